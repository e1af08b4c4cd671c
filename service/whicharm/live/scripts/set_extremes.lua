-- Makes the main metric's extremes those of the items, or with `only_outwards` makes them include the items.
--include _amounts
local counts = unpack(KEYS)
local only_outwards = FLAG_ARGUMENTS
if redis.call('EXISTS', counts) == 0 then return end
local seen = {}
for _, held in ipairs(only_outwards and redis.call('HMGET', counts, 'lowest', 'highest') or {}) do
  seen[#seen + 1] = tonumber(held or '')
end
for excess in ITEMS do
  seen[#seen + 1] = tonumber(excess)
end
redis.call('HDEL', counts, 'lowest', 'highest') -- deleting first lets this run on a full Redis
if #seen > 0 then
  redis.call('HSET', counts, 'lowest', in_full(math.min(unpack(seen))), 'highest', in_full(math.max(unpack(seen))))
end
redis.call('HINCRBY', counts, 'revision', 1)
