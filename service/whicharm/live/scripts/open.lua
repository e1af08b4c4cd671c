-- Marks a shard as ready to serve all its experiments, unless Redis was emptied while it loaded.
local status = unpack(KEYS)
local revision = TEXT_ARGUMENTS -- SQL's revision of the shard, or '' while a wider window's marks still load
if redis.call('HEXISTS', status, 'cursor') == 0 then return end
redis.call('HDEL', status, 'revision') -- deleting first lets this run on a full Redis
redis.call('HSET', status, 'revision', revision, 'ready', 1)
