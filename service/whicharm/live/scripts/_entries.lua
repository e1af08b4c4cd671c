-- Stream entries. A cursor is an entry's id and its random token: ids alone can repeat after a failover.
local function fields_of(entry)
  local fields = {}
  for i = 1, #entry[2], 2 do fields[entry[2][i]] = entry[2][i + 1] end
  return fields
end

local function cursor_of(entry)
  return entry[1] .. ' ' .. (fields_of(entry).token or 'none')
end

-- The entry's id, if the stream holds the one with this cursor.
local function holds(events, cursor)
  local id = string.match(cursor, '^(%S+) ')
  local entry = id and redis.call('XRANGE', events, id, id)[1]
  return entry and cursor_of(entry) == cursor and id
end
