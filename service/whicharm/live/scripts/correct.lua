-- Adds corrections to the counts, so that they match SQL.
-- KEYS: counts
-- ARGV: a field and an amount to add, for each
local counts = KEYS[1]
if redis.call('EXISTS', counts) == 0 then return end
redis.call('HDEL', counts, '') -- changes nothing, but deleting first lets this run on a full Redis
for i = 1, #ARGV, 2 do redis.call('HINCRBYFLOAT', counts, ARGV[i], ARGV[i + 1]) end
redis.call('HINCRBY', counts, 'revision', 1)
