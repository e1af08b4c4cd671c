-- Puts an experiment's definition in force.
-- KEYS: stamps, experiments, then the experiment's own keys, counts and users first
-- ARGV: name, stamp, id, the experiment, its state; after a load also its token and how many users it wrote
-- Reply: 1, or 0 if Redis lost part of the load
local stamps, experiments, counts, users = unpack(KEYS)
if ARGV[6] then
  if redis.call('HGET', counts, 'load') ~= ARGV[6] then return 0 end
  if redis.call('HLEN', users) ~= tonumber(ARGV[7]) then return 0 end
end
redis.call('HDEL', counts, 'load') -- deleting first lets this run on a full Redis
redis.call('HSET', experiments, ARGV[3], ARGV[4])
redis.call('HSET', stamps, ARGV[1], ARGV[2])
if ARGV[5] == 'archived' then redis.call('UNLINK', unpack(KEYS, 3)) end
return 1
