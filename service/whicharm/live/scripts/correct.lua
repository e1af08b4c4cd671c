-- Corrects the counts, so that they match SQL.
--include _amounts
local counts = unpack(KEYS)
if redis.call('EXISTS', counts) == 0 then return end
redis.call('HDEL', counts, '') -- changes nothing, but deleting first lets this run on a full Redis
for field, held, wanted in ITEMS do
  local counted_since = tonumber(redis.call('HGET', counts, field) or 0) - tonumber(held)
  redis.call('HSET', counts, field, in_full(tonumber(wanted) + counted_since))
end
redis.call('HINCRBY', counts, 'revision', 1)
