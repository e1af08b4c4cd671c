-- Stream entries. A cursor is an entry's id and its random token: ids alone can repeat after a failover.
local function fields_of(entry)
  local fields, words = {}, entry[2]
  for i = 1, #words, 2 do fields[words[i]] = words[i + 1] end
  return fields
end

local function cursor_of(entry)
  return entry[1] .. ' ' .. (fields_of(entry).token or 'none')
end

local function id_in(cursor) return string.match(cursor, '^(%S+) ') end

-- Returns whether the stream holds the entry that has this cursor.
local function holds(events, cursor)
  local id = id_in(cursor)
  local entry = id and redis.call('XRANGE', events, id, id)[1]
  return entry and cursor_of(entry) == cursor
end
