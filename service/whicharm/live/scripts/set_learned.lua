-- Stores a changed snapshot or context model, and raises the revision so that workers renew their epochs.
local counts = unpack(KEYS)
local field, value = TEXT_ARGUMENTS
if redis.call('EXISTS', counts) == 0 or (redis.call('HGET', counts, field) or '') == value then return end
redis.call('HDEL', counts, field) -- deleting first lets this run on a full Redis
redis.call('HSET', counts, field, value)
redis.call('HINCRBY', counts, 'revision', 1)
