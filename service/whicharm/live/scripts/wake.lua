-- Wakes a resting writer.
local wake = unpack(KEYS)
if redis.call('EXISTS', wake) == 0 then redis.call('LPUSH', wake, 1) end
