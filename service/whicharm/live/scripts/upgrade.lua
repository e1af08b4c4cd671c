-- Replaces experiments' JSON and sets the shard's format, unless another node has upgraded the shard meanwhile.
local status, experiments = unpack(KEYS)
local format = TEXT_ARGUMENTS
if redis.call('HGET', status, 'format') == Text.FORMAT then return end
redis.call('HDEL', status, 'format') -- deleting first lets this run on a full Redis
redis.call('HSET', status, 'format', format)
for id, experiment in ITEMS do
  if redis.call('HEXISTS', experiments, id) == 1 then redis.call('HSET', experiments, id, experiment) end
end
