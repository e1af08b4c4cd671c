-- wrk ... -- PATH KEY SEED choose NAME EXPERIMENTS BATCH: a new user in each request, the experiments in turn.
-- wrk ... -- PATH KEY SEED reward FILE: each decision id in FILE, once.
local path, headers, seed, next_body
local made = 0

function init(args)
  path, seed = args[1], args[3]
  headers = {Authorization = 'Bearer ' .. args[2], ['Content-Type'] = 'application/json'}
  math.randomseed(tonumber(seed))
  if args[4] == 'reward' then
    local ids = io.lines(args[5])
    next_body = function() return '{"decision_id":"' .. assert(ids(), 'out of decision ids') .. '"}' end
    return
  end
  local name, experiments, batch = args[5], tonumber(args[6]), tonumber(args[7])
  local function one()
    made = made + 1
    -- Random first, so that SQL's index of users is written all over, as real ids would have it.
    return string.format('{"experiment":"%s%d","user_id":"%08x-%s-%d"}',
      name, made % experiments, math.random(0, 2 ^ 31), seed, made)
  end
  next_body = batch == 0 and one or function()
    local items = {}
    for i = 1, batch do items[i] = one() end
    return '{"requests":[' .. table.concat(items, ',') .. ']}'
  end
end

function request()
  return wrk.format('POST', path, headers, next_body())
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests":%d,"seconds":%f,"median_ms":%f,"p99_ms":%f,"errors":%d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
