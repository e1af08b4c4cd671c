-- Formats 2 to 5 kept linked devices in each experiment, and marked them among the holders of deferred decisions.
-- An experiment that has either, or that was being loaded, is left for the writer to load from SQL.
local status, stamps, loads, devices, draws, draw_order = unpack(KEYS)
local name, experiment_id = TEXT_ARGUMENTS
if redis.call('HGET', status, 'format') == Text.FORMAT then return end
local is_served = (redis.call('HGET', stamps, name) or '') ~= ''
if redis.call('UNLINK', devices, draws, draw_order) == 0 and is_served then return end
redis.call('HDEL', status, 'revision')
redis.call('HDEL', loads, experiment_id)
if is_served then redis.call('HSET', stamps, name, '') end
