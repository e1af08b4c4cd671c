-- Looks up an experiment by name or by id.
-- KEYS: status, stamps, experiments, and the tombstone of the one that the caller knows, if any
-- ARGV: name or '', id or ''
-- Reply: {'found', the experiment}; 'deleted'; 'absent'; or 'loading' while the shard cannot tell
local status, stamps, experiments, tombstone = unpack(KEYS)
local id = ARGV[2]
if id == '' then
  local stamp = redis.call('HGET', stamps, ARGV[1])
  if stamp == '' then return {'loading'} end
  id = stamp and string.match(stamp, '^%d+')
end
local experiment = id and redis.call('HGET', experiments, id)
if experiment then return {'found', experiment} end
if tombstone and redis.call('EXISTS', tombstone) == 1 then return {'deleted'} end
return {redis.call('HEXISTS', status, 'ready') == 1 and 'absent' or 'loading'}
