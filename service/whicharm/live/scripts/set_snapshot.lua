-- Stores a changed evidence snapshot or context model, and raises the revision so that workers renew their epochs.
-- KEYS: counts
-- ARGV: the field, its value
local counts, field = KEYS[1], ARGV[1]
if redis.call('EXISTS', counts) == 0 or redis.call('HGET', counts, field) == ARGV[2] then return end
redis.call('HDEL', counts, field) -- deleting first lets this run on a full Redis
redis.call('HSET', counts, field, ARGV[2])
redis.call('HINCRBY', counts, 'revision', 1)
