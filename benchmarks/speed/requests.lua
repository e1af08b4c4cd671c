-- wrk ... -- PATH KEY SEED choose NAME EXPERIMENTS BATCH: a new user in each request, the experiments in turn.
-- With `browser`, `flag` or `mixed` in place of `choose`: from a new address each time, as a page sends it;
-- through OFREP; or with a probe as every 200th request. With `device`, `linked` or `deferred`: with an
-- `anonymous_id` in place of the user or beside it, or with `defer`. With `context`: with eight features.
-- With `known`, the user is an account or a device that links.py has linked.
-- wrk ... -- PATH KEY SEED reward FILE FIELDS: each decision id in FILE, once, with any more FIELDS of JSON.
local path, headers, seed, form, next_body
local made = 0

function init(args)
  path, seed, form = args[1], args[3], args[4]
  headers = {Authorization = 'Bearer ' .. args[2], ['Content-Type'] = 'application/json'}
  math.randomseed(tonumber(seed))
  if form == 'browser' then
    path, headers = path .. '?key=' .. args[2], {
      Accept = '*/*', ['Accept-Encoding'] = 'gzip, deflate, br, zstd', ['Accept-Language'] = 'en-GB,en;q=0.9',
      ['Content-Type'] = 'text/plain;charset=UTF-8', Origin = 'https://shop.example', Referer = 'https://shop.example/',
      ['Sec-Fetch-Dest'] = 'empty', ['Sec-Fetch-Mode'] = 'cors', ['Sec-Fetch-Site'] = 'cross-site',
      ['User-Agent'] = 'Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0',
      ['X-Forwarded-Proto'] = 'https',
    }
  elseif form == 'reward' then
    local ids = io.lines(args[5])
    next_body = function() return '{"decision_id":"' .. assert(ids(), 'out of decision ids') .. '"' .. args[6] .. '}' end
    return
  end
  local name, experiments, batch = args[5], tonumber(args[6]), tonumber(args[7])
  local function one()
    made = made + 1
    -- Random first, so that SQL's index of users is written all over, as real ids would have it.
    local user = string.format('%08x-%s-%d', math.random(0, 2 ^ 31), seed, made)
    if form == 'known' then
      user = string.format('%08x-%s', made * 2654435761 % 2 ^ 32, made % 2 == 0 and 'account' or 'device')
    end
    if form == 'flag' then return '{"context":{"targetingKey":"' .. user .. '"}}' end
    local more = form == 'deferred' and ',"defer":true'
      or form == 'linked' and string.format(',"anonymous_id":"%08x-d%s-%d"', math.random(0, 2 ^ 31), seed, made) or ''
    if form == 'context' then
      local random = math.random
      more = string.format(',"context":{"device":"%s","browser":"%s","returning":%s,"country":"country-%d",'
        .. '"source":"%s","basket":%.2f,"hour":%d,"visits":%d}', ({'phone', 'desktop', 'tablet'})[random(3)],
        ({'chrome', 'safari', 'edge'})[random(3)], tostring(random() < 0.3), random(20),
        ({'search', 'direct', 'ads'})[random(3)], 100 * random(), random(0, 23), random(9))
    end
    local field = form == 'device' and 'anonymous_id' or 'user_id'
    return string.format('{"experiment":"%s%d","%s":"%s"%s}', name, made % experiments, field, user, more)
  end
  next_body = batch == 0 and one or function()
    local items = {}
    for i = 1, batch do items[i] = one() end
    return '{"requests":[' .. table.concat(items, ',') .. ']}'
  end
end

local sent = 0

function request()
  sent = sent + 1
  if form == 'mixed' and sent % 200 == 0 then return wrk.format('GET', '/healthz') end
  if form == 'browser' then
    headers['X-Forwarded-For'] = string.format('2001:db8:%x:%x::1', math.random(0, 65535), math.random(0, 65535))
  end
  return wrk.format('POST', path, headers, next_body())
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests":%d,"seconds":%f,"median_ms":%f,"p99_ms":%f,"errors":%d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
