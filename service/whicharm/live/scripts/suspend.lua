-- Stops an experiment's decisions and rewards until it is loaded again. Returns 1 if it did so.
local status, stamps, loads, counts, draws = unpack(KEYS)
local name, experiment_id = TEXT_ARGUMENTS
local only_if_no_trials = FLAG_ARGUMENTS -- a deferred decision that waits counts as a trial here
if only_if_no_trials and tonumber(redis.call('HGET', counts, 'trials') or 0) + redis.call('EXISTS', draws) > 0 then
  return 0
end
redis.call('HDEL', status, 'revision') -- so that the writer loads it if the caller dies
redis.call('HDEL', loads, experiment_id)
redis.call('HSET', stamps, name, '')
return 1
