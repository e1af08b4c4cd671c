-- Removes a deleted experiment, and leaves a tombstone for the workers that still know of it.
local experiments, loads, tombstone, counts, users, marks, sums, exposed, draws, draw_order, aliases = unpack(KEYS)
local experiment_id, tombstone_seconds = TEXT_ARGUMENTS
-- Deleting first lets this run on a full Redis.
redis.call('UNLINK', counts, users, marks, sums, exposed, draws, draw_order, aliases)
redis.call('HDEL', experiments, experiment_id)
redis.call('HDEL', loads, experiment_id)
redis.call('SET', tombstone, '', 'EX', tombstone_seconds)
