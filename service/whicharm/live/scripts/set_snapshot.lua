-- Stores a changed evidence snapshot, and raises the revision so that workers renew their epochs.
-- KEYS: counts
-- ARGV: the snapshot
local counts = KEYS[1]
if redis.call('EXISTS', counts) == 0 or redis.call('HGET', counts, 'advice') == ARGV[1] then return end
redis.call('HDEL', counts, 'advice') -- deleting first lets this run on a full Redis
redis.call('HSET', counts, 'advice', ARGV[1])
redis.call('HINCRBY', counts, 'revision', 1)
