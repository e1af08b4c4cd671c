-- Credits a batch of rewards to one metric of one experiment, and logs them.
-- Reply: after Reply.OK and the claim, the event's note: a RewardStatus and the trial for each reward
--include _visitors
local event, longest_mark_ms = TEXT_ARGUMENTS -- the event is '' if there is nothing to log
local preferences = TEXT_ARGUMENTS -- a variant's id for each reward that comes with no amount
local metric, since_ms, window_ms, mark_ms, low, high, missing_reward, sign = NUMBER_ARGUMENTS
local adds_up = FLAG_ARGUMENTS
local owner_suffix = metric == 0 and '' or string.char(metric) -- as in `keys.mark_owner`

-- While marks load after a window was widened, `unmarked` has two times and then the widened metrics' positions.
-- Trials decided between those times may have rewards whose marks Redis does not have yet.
local unmarked = redis.call('HGET', counts, 'unmarked')
local function awaits_marks(decided_at_ms)
  local first_ms, last_ms, widened = string.match(unmarked, '(%S+) (%S+)(.*)')
  if not is_listed(metric, widened .. ' ') then return false end
  return tonumber(first_ms) <= decided_at_ms and decided_at_ms <= tonumber(last_ms)
end

-- Adds a trial's summed reward to what this call will add to the counts, or with `times` -1 takes it away.
local added_by_cell = {}
local function count(trial, reward, times)
  if metric > 0 then return end -- the policy reads only the main metric
  local cell = cell_of(trial)
  local added = added_by_cell[cell] or {rewarded = 0, total = 0, squares = 0}
  local excess = sign * (math.min(math.max(reward, low), high) - missing_reward)
  added.rewarded = added.rewarded + times
  added.total = added.total + times * excess
  added.squares = added.squares + times * excess * excess
  added_by_cell[cell] = added
end

-- Adds a reward to its trial's sum, and counts the new sum in place of the old.
local function add_to_sum(trial, owner, amount)
  local before = tonumber(redis.call('HGET', sums, owner) or '')
  if before then count(trial, before, -1) end
  local total = amount + (before or 0)
  redis.call('HSET', sums, owner, string.format('%.17g', total))
  redis.call('HINCRBY', sums, owner .. Text.REWARD_COUNT_SUFFIX, 1)
  count(trial, total, 1)
end

-- Counts a reward, unless it is late, a repeat or one too many. Returns its RewardStatus.
local function count_once(trial, decided_at_ms, amount, event_hash, is_by_user)
  local owner = nonce_of(trial) .. owner_suffix
  local mark = owner .. event_hash
  local is_late = now_ms > decided_at_ms + window_ms
  if is_late and tonumber(redis.call('ZSCORE', marks, mark) or 0) <= now_ms then return RewardStatus.LATE end
  if adds_up and tonumber(redis.call('HGET', sums, owner .. Text.REWARD_COUNT_SUFFIX) or 0) >= Number.MAX_REWARDS then
    return redis.call('ZSCORE', marks, mark) and RewardStatus.REPEAT or RewardStatus.TOO_MANY
  end
  if is_late or redis.call('ZADD', marks, 'NX', decided_at_ms + mark_ms, mark) == 0 then
    return (is_by_user or adds_up) and RewardStatus.REPEAT or RewardStatus.DUPLICATE
  end
  if adds_up then add_to_sum(trial, owner, amount) else count(trial, amount, 1) end
  return RewardStatus.COUNTED
end

-- Returns a duel's reward (1 if the variant beat its rival), or nil and the RewardStatus that refuses the answer.
-- An answer names the variant that was preferred, or else is a tie and comes with its amount.
local function judge_pair(trial, amount, preferred)
  local variant, rival = variants_of(trial, rivals)
  if preferred and preferred ~= variant and preferred ~= rival then return nil, RewardStatus.NOT_SHOWN end
  if rival == variant then return nil, RewardStatus.SOLO end
  return amount or (preferred == variant and 1 or 0)
end

-- Credits a reward to its trial, first exposing a deferred decision that it names. Returns its RewardStatus.
local function credit(trial, is_by_user, amount, preferred, occurred_by_ms, event_hash)
  local decided_at_ms, refusal = time_of(trial), nil
  if occurred_by_ms ~= '' and tonumber(occurred_by_ms) < decided_at_ms then return RewardStatus.EARLY end
  if rivals ~= '' then amount, refusal = judge_pair(trial, amount, preferred) end
  if refusal then return refusal end
  if not is_by_user and is_deferred(trial) then
    local exposure = decisions().expose(trial, Change.EXPOSED_BY_REWARD)
    if exposure ~= RewardStatus.COUNTED and exposure ~= RewardStatus.DUPLICATE then return exposure end
  end
  if decided_at_ms < since_ms then return RewardStatus.NOT_COVERED end
  if unmarked and awaits_marks(decided_at_ms) then return RewardStatus.WIDENING end
  return count_once(trial, decided_at_ms, amount, event_hash, is_by_user)
end

-- Forgets some of the marks that have expired, with their sums. A few go at each call, so that none blocks.
local function forget_old_marks(most)
  local old = redis.call('ZRANGEBYSCORE', marks, '-inf', now_ms, 'LIMIT', '0', most)
  if #old > 0 then redis.call('ZREM', marks, unpack(old)) end
  for _, mark in ipairs(old) do
    if #mark > Size.EVENT_HASH then -- it ends with an event id's hash, so its trial has a sum
      local owner = string.sub(mark, 1, #mark - Size.EVENT_HASH)
      redis.call('HDEL', sums, owner, owner .. Text.REWARD_COUNT_SUFFIX)
    end
  end
end

local notes, preferences_read, any_counted = {}, 0, false
-- A target is the assignment in a decision id, or else the hashes of a user and any device.
for target, amount, occurred_by_ms, event_hash in ITEMS do
  local place, trial, preferred = #notes, target, nil
  local is_by_user = #target ~= Size.TRIAL and not is_deferred(target)
  if is_by_user then trial = target ~= '' and decisions().find_and_link(place, target) end
  if amount == '' then
    preferences_read = preferences_read + 1
    preferred = string.byte(preferences, preferences_read)
  end
  if trial then
    local status = credit(trial, is_by_user, tonumber(amount), preferred, occurred_by_ms, event_hash)
    any_counted = any_counted or status == RewardStatus.COUNTED
    notes[#notes + 1] = status .. trial_of(trial)
  else
    notes[#notes + 1] = RewardStatus.NOT_ENROLLED .. string.rep('\0', Size.TRIAL)
  end
end

local note = table.concat(notes)
log_changes() -- first, so that SQL has a trial before its reward
local claim = event ~= '' and log(events, token, event, note) or ''
for cell, added in pairs(added_by_cell) do
  redis.call('HINCRBYFLOAT', counts, Count.REWARDED .. cell, added.rewarded)
  redis.call('HINCRBYFLOAT', counts, Count.TOTAL .. cell, added.total)
  redis.call('HINCRBYFLOAT', counts, Count.SQUARES .. cell, added.squares)
end
if next(added_by_cell) then redis.call('HINCRBY', counts, 'revision', '1') end
if any_counted then
  -- Keep all marks while a wider window loads, since it may prolong them. PEXPIRE clears them once rewards stop.
  if not unmarked then forget_old_marks(2 * #notes + 100) end
  redis.call('PEXPIRE', marks, longest_mark_ms)
  if adds_up then redis.call('PEXPIRE', sums, longest_mark_ms) end
end
return {Reply.OK, claim, note}
