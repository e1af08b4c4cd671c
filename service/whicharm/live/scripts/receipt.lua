-- Records, for a few seconds, that SQL holds the entries with these cursors.
local receipts = unpack(KEYS)
local kept_seconds = 3
local now = tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', receipts, '-inf', now - kept_seconds) -- deleting first lets this run on a full Redis
for cursor in ITEMS do
  redis.call('ZADD', receipts, now, cursor)
end
redis.call('EXPIRE', receipts, kept_seconds)
