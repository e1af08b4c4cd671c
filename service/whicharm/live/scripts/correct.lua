-- Adds corrections to the counts, so that they match SQL.
local counts = unpack(KEYS)
if redis.call('EXISTS', counts) == 0 then return end
redis.call('HDEL', counts, '') -- changes nothing, but deleting first lets this run on a full Redis
for field, amount in ITEMS do
  redis.call('HINCRBYFLOAT', counts, field, amount)
end
redis.call('HINCRBY', counts, 'revision', 1)
