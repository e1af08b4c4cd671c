-- Moves the first entries of the stream to the stream `upgraded`, each with its event in the current form.
-- After the last page, `upgraded` takes the stream's place, and the shard gets the current format.
-- Entries keep their cursors. If they are no longer the first, another node has moved them, and this call stops.
--include _entries
local status, events, upgraded = unpack(KEYS)
local old_format = TEXT_ARGUMENTS
local is_last_page = FLAG_ARGUMENTS
if redis.call('HGET', status, 'format') == Text.FORMAT then return end
redis.call('HDEL', status, 'format') -- deleting first lets this run on a full Redis
redis.call('HSET', status, 'format', old_format) -- so that no writer reads half a stream, even if it had no format

local function first_entry() return redis.call('XRANGE', events, '-', '+', 'COUNT', 1)[1] end

local function move(entry, event)
  local fields = fields_of(entry)
  redis.call('XDEL', events, entry[1])
  redis.call('XADD', upgraded, entry[1],
    'token', fields.token or 'none', 'event', event or fields.event or '', 'note', fields.note or '')
end

for cursor, event in ITEMS do
  local entry = first_entry()
  if not entry or cursor_of(entry) ~= cursor then return end
  move(entry, event)
end
if is_last_page then
  for entry in first_entry do move(entry) end -- running workers have logged these since the page was read
  if redis.call('EXISTS', upgraded) == 1 then redis.call('RENAME', upgraded, events) end
  redis.call('HSET', status, 'format', Text.FORMAT)
end
