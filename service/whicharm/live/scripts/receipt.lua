-- Records, for a few seconds, that SQL holds the entries with these cursors.
-- KEYS: receipts
-- ARGV: cursors
local receipts, now = KEYS[1], tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', receipts, '-inf', now - 3) -- deleting first lets this run on a full Redis
for _, cursor in ipairs(ARGV) do redis.call('ZADD', receipts, now, cursor) end
redis.call('EXPIRE', receipts, 3)
