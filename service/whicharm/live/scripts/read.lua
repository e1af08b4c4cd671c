-- Returns the entries that follow a cursor, up to a size.
-- KEYS: status, events
-- ARGV: the cursor, the last id wanted, the most entries and bytes (the entry that passes it is the last)
-- Reply: {1 if no more follow, then a cursor, an event and a note for each}; or an error if Redis lacks the cursor
--include _entries
local status, events = unpack(KEYS)
local after = '0'
if redis.call('HGET', status, 'cursor') ~= ARGV[1] then
  -- Checked at each read, or a failover between two reads could hide a gap.
  after = holds(events, ARGV[1])
  if not after then return redis.error_reply('REWOUND it went back in time while it was being read') end
end
local reply, bytes = {0}, 0
while #reply < 3 * ARGV[3] and bytes < tonumber(ARGV[4]) do
  local entry = redis.call('XRANGE', events, '(' .. after, ARGV[2], 'COUNT', 1)[1]
  if not entry then
    reply[1] = 1
    break
  end
  local fields = fields_of(entry)
  after = entry[1]
  for _, part in ipairs({cursor_of(entry), fields.event or '', fields.note or ''}) do
    reply[#reply + 1], bytes = part, bytes + #part
  end
end
return reply
