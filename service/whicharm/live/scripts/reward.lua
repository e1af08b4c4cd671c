-- Credits a batch of rewards to one metric of one experiment, and logs them.
-- ARGV: after those of _visitors, the event ('' if there is nothing to log), the keys' lifetime in ms, the most
--       rewards a trial takes; the metric's position, first trial time, window, mark lifetime, worst and best
--       reward; then for each reward: a trial, a draw or the hashes of a user and device, the amount, when it
--       occurred in ms, and a hash of its event id if rewards add up
-- Reply: 'changed'; or {'ok', a status byte and the trial for each reward, a claim or ''}
--include _visitors
local most, metric, since = tonumber(ARGV[11]), tonumber(ARGV[12]), tonumber(ARGV[13])
local window, lifetime, worst, best = tonumber(ARGV[14]), tonumber(ARGV[15]), tonumber(ARGV[16]), tonumber(ARGV[17])
-- After a widening of these metrics, trials decided between these times may have rewards that Redis has not been
-- told of yet.
local unmarked_from, unmarked_to, widened =
  string.match(redis.call('HGET', counts, 'unmarked') or '', '(%S+) (%S+)(.*)')
local awaits_marks = widened and string.find(widened .. ' ', ' ' .. metric .. ' ', 1, true)

local note, added, any_counted, adding = {}, {}, false, ARGV[21] ~= ''
local suffix = metric == 0 and '' or string.char(metric)
local function count(cell, total, sign)
  if metric > 0 then return end -- the policy reads only the main metric
  local reward = math.min(math.max((total - worst) / (best - worst), 0), 1)
  for letter, amount in pairs({R = 1, S = reward, Q = reward * reward}) do
    added[letter .. cell] = (added[letter .. cell] or 0) + sign * amount
  end
end

for i = 18, #ARGV, 4 do
  local trial, total, status = ARGV[i], tonumber(ARGV[i + 1]), 'u'
  local by_user = #trial % 16 == 0
  if by_user then trial = find(#note, trial) end
  if trial then
    local cell, owner, decided = string.sub(trial, 1, 3), string.sub(trial, 12, 19) .. suffix, time_of(trial)
    local mark, is_late = owner .. ARGV[i + 3], now > decided + window
    local is_early = ARGV[i + 2] ~= '' and tonumber(ARGV[i + 2]) < decided
    local refusal = is_early and 'e'
    if is_duel then -- the amount is the preferred variant, or -1 for a tie
      local first, second = variants_of(trial)
      refusal = refusal or total >= 0 and total ~= first and total ~= second and 'b' or first == second and 's'
      total = total == first and 1 or total == second and 0 or 0.5
    end
    local exposure = #trial == DRAW_BYTES and not (by_user or refusal) and expose(trial, 'y') or 'd'
    if refusal then
      status = refusal
    elseif exposure ~= 'c' and exposure ~= 'd' then
      status = exposure
    elseif decided < since then
      status = 'o'
    elseif awaits_marks and tonumber(unmarked_from) <= decided and decided <= tonumber(unmarked_to) then
      status = 'w'
    elseif is_late and tonumber(redis.call('ZSCORE', marks, mark) or 0) <= now then
      status = 'l'
    elseif adding and tonumber(redis.call('HGET', sums, owner .. '#') or 0) >= most then
      status = redis.call('ZSCORE', marks, mark) and 'r' or 'm'
    elseif is_late or redis.call('ZADD', marks, 'NX', decided + lifetime, mark) == 0 then
      status = (by_user or adding) and 'r' or 'd'
    else
      if adding then
        local before = tonumber(redis.call('HGET', sums, owner) or '')
        if before then count(cell, before, -1) end
        total = total + (before or 0)
        redis.call('HSET', sums, owner, string.format('%.17g', total))
        redis.call('HINCRBY', sums, owner .. '#', 1)
      end
      count(cell, total, 1)
      status, any_counted = 'c', true
    end
  end
  note[#note + 1] = status .. string.sub(trial or string.rep('\0', 19), 1, 19)
end

local items = #note
note = table.concat(note)
log_changes() -- first, so that SQL has a trial before its reward
local claim = ARGV[9] ~= '' and log(events, token, ARGV[9], note) or ''
if next(added) then
  for field, amount in pairs(added) do redis.call('HINCRBYFLOAT', counts, field, amount) end
  redis.call('HINCRBY', counts, 'revision', 1)
end
if any_counted then
  -- Old marks go a few at a time, so that no call blocks; the keys' expiry takes the last ones.
  -- None goes while a widening is being loaded, which has yet to prolong them.
  local old = widened and {} or redis.call('ZRANGEBYSCORE', marks, '-inf', now, 'LIMIT', 0, 2 * items + 100)
  if #old > 0 then redis.call('ZREM', marks, unpack(old)) end
  for _, mark in ipairs(old) do
    if #mark > 12 then -- it ends with an event id's hash, so its trial has a sum
      local owner = string.sub(mark, 1, -13)
      redis.call('HDEL', sums, owner, owner .. '#')
    end
  end
  redis.call('PEXPIRE', marks, ARGV[10])
  if adding then redis.call('PEXPIRE', sums, ARGV[10]) end
end
return {'ok', note, claim}
