-- Converts an experiment's counts from formats 1 to 4, whose sums were of rewards rescaled to [0, 1].
-- Those may have lost digits, and had no extremes, so it leaves a load that makes the writer correct them from SQL.
--include _amounts
local status, loads, counts = unpack(KEYS)
local experiment_id, load = TEXT_ARGUMENTS
local span, missing, worst, best = NUMBER_ARGUMENTS -- the missing reward rescaled, and the excess of each end
if tonumber(redis.call('HGET', status, 'format') or 0) > 4 or redis.call('EXISTS', counts) == 0 then return end
redis.call('HDEL', status, 'revision') -- deleting first lets this run on a full Redis
redis.call('HSETNX', loads, experiment_id, load) -- a load that is under way also ends with SQL's counts
redis.call('HINCRBY', counts, 'revision', 1)
redis.call('HDEL', counts, 'advice')
local is_same = span == 1 and missing == 0
if not is_same then redis.call('HDEL', counts, 'model') end
if redis.call('HSETNX', counts, 'highest', in_full(best)) == 0 then return end -- another node has converted them
redis.call('HSET', counts, 'lowest', in_full(worst))
for _, field in ipairs(is_same and {} or redis.call('HKEYS', counts)) do
  if string.sub(field, 1, 1) == Count.REWARDED then
    local total, squares = Count.TOTAL .. string.sub(field, 2), Count.SQUARES .. string.sub(field, 2)
    local held = redis.call('HMGET', counts, field, total, squares)
    local successes = tonumber(held[2] or 0)
    local excess = successes - missing * held[1]
    local excess_squares = math.max((held[3] or 0) - missing * (successes + excess), 0)
    redis.call('HSET', counts, total, in_full(span * excess), squares, in_full(span * span * excess_squares))
  end
end
