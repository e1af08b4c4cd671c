-- Stops an experiment's decisions and rewards until it is loaded again.
-- KEYS: status, stamps, loads, counts, draws
-- ARGV: name, id, '1' to do so only if it has no trials, and no deferred decision waits to become one
-- Reply: 1 if suspended
local status, stamps, loads, counts, draws = unpack(KEYS)
if ARGV[3] == '1' and tonumber(redis.call('HGET', counts, 'trials') or 0) + redis.call('EXISTS', draws) > 0 then return 0 end
redis.call('HDEL', status, 'revision') -- so that the writer loads it if the caller dies
redis.call('HDEL', loads, ARGV[2])
redis.call('HSET', stamps, ARGV[1], '')
return 1
