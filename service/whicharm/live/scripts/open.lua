-- Marks a shard as ready to serve all its experiments, unless Redis was emptied while it loaded.
local status = unpack(KEYS)
local revision = TEXT_ARGUMENTS -- the history's, or '' if a widening is still being loaded
if redis.call('HEXISTS', status, 'cursor') == 0 then return end
redis.call('HDEL', status, 'revision') -- deleting first lets this run on a full Redis
redis.call('HSET', status, 'revision', revision, 'ready', 1)
