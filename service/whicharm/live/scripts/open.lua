-- Marks a shard as ready to serve all its experiments, unless Redis was emptied while it loaded.
-- KEYS: status
-- ARGV: the history's revision, or '' if a widening is still being loaded
if redis.call('HEXISTS', KEYS[1], 'cursor') == 0 then return end
redis.call('HDEL', KEYS[1], 'revision') -- deleting first lets this run on a full Redis
redis.call('HSET', KEYS[1], 'revision', ARGV[1], 'ready', 1)
