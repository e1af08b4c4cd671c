-- Returns an experiment's counts, and the last event that they include.
-- KEYS: events, counts, users
-- Reply: the stream's last id or '', the counts, how many users
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
return {last and last[1] or '', redis.call('HGETALL', KEYS[2]), redis.call('HLEN', KEYS[3])}
