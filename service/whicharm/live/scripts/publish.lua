-- Puts an experiment's definition in force.
-- ARGV: after those of _load_step, name, stamp, the experiment, its state
-- Reply: 1, or 0 if Redis lost part of the load
--include _load_step
move_on() -- it deletes first, which lets this run on a full Redis
redis.call('HSET', experiments, id, ARGV[8])
redis.call('HSET', stamps, ARGV[6], ARGV[7])
if ARGV[9] == 'archived' then redis.call('UNLINK', unpack(KEYS, 5)) end
return 1
