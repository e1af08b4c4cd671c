-- Credits the rewards of one experiment's batch, and logs them.
-- KEYS: stamps, events, counts, users, marks, sums
-- ARGV: name, stamp, now, window and mark lifetime in ms, the range's low and high, the most rewards a trial
--       takes, token, event, then for each reward: a trial or a user hash, the amount, when it occurred in ms,
--       and a hash of its event id if rewards add up
-- Reply: 'changed'; or {'ok', a status byte and the trial for each reward, a claim or ''}
--include _log
local stamps, events, counts, users, marks, sums = unpack(KEYS)
if redis.call('HGET', stamps, ARGV[1]) ~= ARGV[2] then return {'changed'} end
local now, window, lifetime = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local low, high, most = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
-- After a widening, trials decided between these times may have rewards that Redis has not been told of yet.
local unmarked_from, unmarked_to = string.match(redis.call('HGET', counts, 'unmarked') or '', '(%S+) (%S+)')

local note, added, logged, adding = {}, {}, false, ARGV[14] ~= ''
local function count(cell, total, sign)
  local reward = (math.min(math.max(total, low), high) - low) / (high - low)
  for letter, amount in pairs({R = 1, S = reward, Q = reward * reward}) do
    added[letter .. cell] = (added[letter .. cell] or 0) + sign * amount
  end
end

for i = 11, #ARGV, 4 do
  local trial, total, status = ARGV[i], tonumber(ARGV[i + 1]), 'u'
  local by_user = #trial == 16
  if by_user then trial = redis.call('HGET', users, trial) end
  if trial then
    local cell, nonce, decided = string.sub(trial, 1, 3), string.sub(trial, 12, 19), 0
    for place = 4, 11 do decided = decided * 256 + string.byte(trial, place) end
    local mark, is_late = nonce .. ARGV[i + 3], now > decided + window
    if ARGV[i + 2] ~= '' and tonumber(ARGV[i + 2]) < decided then
      status = 'e'
    elseif unmarked_from and tonumber(unmarked_from) <= decided and decided <= tonumber(unmarked_to) then
      status = 'w'
    elseif is_late and tonumber(redis.call('ZSCORE', marks, mark) or 0) <= now then
      status, logged = 'l', true
    elseif adding and tonumber(redis.call('HGET', sums, nonce .. '#') or 0) >= most then
      status = redis.call('ZSCORE', marks, mark) and 'r' or 'm'
    elseif is_late or redis.call('ZADD', marks, 'NX', decided + lifetime, mark) == 0 then
      status, logged = (by_user or adding) and 'r' or 'd', logged or not (by_user or adding)
    else
      if adding then
        local before = tonumber(redis.call('HGET', sums, nonce) or '')
        if before then count(cell, before, -1) end
        total = total + (before or 0)
        redis.call('HSET', sums, nonce, string.format('%.17g', total))
        redis.call('HINCRBY', sums, nonce .. '#', 1)
      end
      count(cell, total, 1)
      status, logged = 'c', true
    end
  end
  note[#note + 1] = status .. string.sub(trial or string.rep('\0', 19), 1, 19)
end

local items = #note
note = table.concat(note)
local claim = logged and log(events, ARGV[9], ARGV[10], note)
  or items > 0 and is_claim(ARGV[9]) and log(events, ARGV[9]) or ''
if next(added) then
  for field, amount in pairs(added) do redis.call('HINCRBYFLOAT', counts, field, amount) end
  redis.call('HINCRBY', counts, 'revision', 1)
  -- Old marks go a few at a time, so that no call blocks; the keys' expiry takes the last ones.
  -- None goes while a widening is being loaded, which has yet to prolong them.
  local old = unmarked_from and {} or redis.call('ZRANGEBYSCORE', marks, '-inf', now, 'LIMIT', 0, 2 * items + 100)
  if #old > 0 then redis.call('ZREM', marks, unpack(old)) end
  redis.call('PEXPIRE', marks, lifetime)
  if adding then
    for _, mark in ipairs(old) do
      local nonce = string.sub(mark, 1, 8)
      redis.call('HDEL', sums, nonce, nonce .. '#')
    end
    redis.call('PEXPIRE', sums, lifetime)
  end
end
return {'ok', note, claim}
