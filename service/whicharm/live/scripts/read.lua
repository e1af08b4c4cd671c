-- Returns the entries that follow a cursor, up to the id `through`. The entry that passes `max_bytes` is the last.
-- Reply: {1 if no more follow, then a cursor, an event and a note for each}; or an error if Redis lacks the cursor
--include _entries
local status, events = unpack(KEYS)
local cursor, through = TEXT_ARGUMENTS
local max_entries, max_bytes = NUMBER_ARGUMENTS
-- The cursor is checked at each read, or a failover or a restore between two reads could go unseen.
local is_from_start = (redis.call('HGET', status, 'cursor') or '') == cursor
if not (is_from_start or holds(events, cursor)) then
  return redis.error_reply('REWOUND it went back in time while it was being read')
end

local after = is_from_start and '0' or id_in(cursor)
local reply, entries, bytes = {0}, 0, 0
while entries < max_entries and bytes < max_bytes do
  local entry = redis.call('XRANGE', events, '(' .. after, through, 'COUNT', 1)[1]
  if not entry then
    reply[1] = 1
    break
  end
  local fields = fields_of(entry)
  after = entry[1]
  entries = entries + 1
  for _, part in ipairs({cursor_of(entry), fields.event or '', fields.note or ''}) do
    reply[#reply + 1] = part
    bytes = bytes + #part
  end
end
return reply
