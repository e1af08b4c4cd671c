-- The start of load.lua and publish.lua. If the stored progress is not `before`, Redis has lost part of the
-- load, and the script returns 0. Otherwise the script ends with `move_on`, and returns 1.
local status, stamps, experiments, loads, counts, users, marks, sums, exposed, draws, draw_order, aliases = unpack(KEYS)
-- `before` and `after` are each a `Load`, or '' for none. reward.lua describes `unmarked`.
local experiment_id, before, after, unmarked, longest_mark_ms = TEXT_ARGUMENTS
if redis.call('HEXISTS', status, 'cursor') == 0 or (redis.call('HGET', loads, experiment_id) or '') ~= before then
  return 0
end

local function move_on()
  redis.call('HDEL', status, 'revision') -- so that the writer and the workers read the stamps again
  if after == '' then redis.call('HDEL', loads, experiment_id) else redis.call('HSET', loads, experiment_id, after) end
  redis.call('HDEL', counts, 'unmarked')
  if unmarked ~= '' then redis.call('HSET', counts, 'unmarked', unmarked) end
  redis.call('PEXPIRE', marks, longest_mark_ms)
  redis.call('PEXPIRE', sums, longest_mark_ms)
end
