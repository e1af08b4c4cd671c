-- Stops an experiment's decisions and rewards until it is loaded again.
-- KEYS: status, stamps, loads, counts
-- ARGV: name, id, '1' to do so only if it has no trials
-- Reply: 1 if suspended
local status, stamps, loads, counts = unpack(KEYS)
if ARGV[3] == '1' and tonumber(redis.call('HGET', counts, 'trials') or 0) > 0 then return 0 end
redis.call('HDEL', status, 'revision') -- so that the writer loads it if the caller dies
redis.call('HDEL', loads, ARGV[2])
redis.call('HSET', stamps, ARGV[1], '')
return 1
