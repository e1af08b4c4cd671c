-- Wakes a resting writer.
-- KEYS: wake
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('LPUSH', KEYS[1], 1) end
