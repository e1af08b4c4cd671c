-- Puts an experiment's definition in force.
--include _load_step
local name, stamp, experiment = TEXT_ARGUMENTS
local is_archived = FLAG_ARGUMENTS
move_on() -- it deletes first, which lets this run on a full Redis
redis.call('HSET', experiments, experiment_id, experiment)
redis.call('HSET', stamps, name, stamp)
redis.call('HDEL', counts, 'narrowing')
if is_archived then redis.call('UNLINK', counts, users, marks, sums, exposed, draws, draw_order, aliases) end
return 1
