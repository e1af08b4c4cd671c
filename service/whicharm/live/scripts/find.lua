-- Looks up an experiment by its name or its id; the other argument is ''.
-- Reply: {Reply.OK, the experiment}; or Reply.DELETED, Reply.ABSENT, or Reply.LOADING while the shard cannot tell
local status, stamps, experiments, tombstone = unpack(KEYS) -- no tombstone unless the caller knows the experiment
local name, experiment_id = TEXT_ARGUMENTS
if experiment_id == '' then
  local stamp = redis.call('HGET', stamps, name)
  if stamp == '' then return {Reply.LOADING} end
  experiment_id = stamp and string.match(stamp, '^%d+')
end
local experiment = experiment_id and redis.call('HGET', experiments, experiment_id)
if experiment and redis.call('HGET', status, 'format') ~= Text.FORMAT then return {Reply.LOADING} end
if experiment then return {Reply.OK, experiment} end
if tombstone and redis.call('EXISTS', tombstone) == 1 then return {Reply.DELETED} end
return {redis.call('HEXISTS', status, 'ready') == 1 and Reply.ABSENT or Reply.LOADING}
