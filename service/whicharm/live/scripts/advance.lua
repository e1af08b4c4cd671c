-- Drops the events up to the history's cursor.
-- A cursor that Redis has never seen means that one side went back in time.
-- KEYS: status, stamps, events, loads
-- ARGV: installation, cursor, '1' to close the shard for a rebuild in that case, format
-- Reply: the shard's revision, '' if it has none; or an error if the shard is another installation's
--include _entries
local status, stamps, events, loads = unpack(KEYS)
local held = redis.call('HMGET', status, 'installation', 'cursor', 'revision')
if held[1] and held[1] ~= ARGV[1] then return redis.error_reply('FOREIGN installation') end
if held[2] == ARGV[2] then return held[3] or '' end

-- Each branch deletes first, since a full Redis lets a script go on once it has written.
local id = held[2] and holds(events, ARGV[2])
if id then
  redis.call('XTRIM', events, 'MINID', id)
  redis.call('XDEL', events, id)
  redis.call('HSET', status, 'format', ARGV[4], 'cursor', ARGV[2])
  return held[3] or ''
end
if ARGV[3] == '1' then
  redis.call('UNLINK', stamps, status, loads)
  redis.call('HSET', status, 'installation', ARGV[1], 'format', ARGV[4], 'cursor', ARGV[2])
end
return ''
