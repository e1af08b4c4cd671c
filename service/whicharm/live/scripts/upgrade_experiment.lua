-- Replaces an experiment's JSON with its current form, unless the shard has been upgraded meanwhile.
local status, experiments = unpack(KEYS)
local experiment_id, experiment = TEXT_ARGUMENTS
if redis.call('HGET', status, 'format') == Text.FORMAT then return end
-- Deleting first lets this run on a full Redis.
if redis.call('HDEL', experiments, experiment_id) == 0 then return end
redis.call('HSET', experiments, experiment_id, experiment)
