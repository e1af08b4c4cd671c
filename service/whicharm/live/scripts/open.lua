-- Declares a shard in step with the history, unless Redis was emptied while it loaded.
-- KEYS: status
-- ARGV: revision
if redis.call('HEXISTS', KEYS[1], 'cursor') == 0 then return 0 end
redis.call('HDEL', KEYS[1], 'revision') -- deleting first lets this run on a full Redis
redis.call('HSET', KEYS[1], 'revision', ARGV[1], 'ready', 1)
return 1
