-- The start of load.lua and publish.lua: advances an experiment's load, unless Redis has lost its progress.
-- KEYS: status, stamps, experiments, loads, then the experiment's own
-- ARGV: id, the load before and after ('' for none), the times of the trials that await their marks and
--       the metrics' positions ('' for none), the keys' lifetime in ms
local status, stamps, experiments, loads, counts, users, marks, sums, devices, exposed, draws, draw_order = unpack(KEYS)
local id, lifetime = ARGV[1], ARGV[5]
if redis.call('HEXISTS', status, 'cursor') == 0 or (redis.call('HGET', loads, id) or '') ~= ARGV[2] then
  return 0
end
local function move_on()
  redis.call('HDEL', status, 'revision') -- so that the writer and the workers read the stamps again
  if ARGV[3] == '' then redis.call('HDEL', loads, id) else redis.call('HSET', loads, id, ARGV[3]) end
  if ARGV[4] == '' then redis.call('HDEL', counts, 'unmarked') else redis.call('HSET', counts, 'unmarked', ARGV[4]) end
  redis.call('PEXPIRE', marks, lifetime)
  redis.call('PEXPIRE', sums, lifetime)
  return 1
end
