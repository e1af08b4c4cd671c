-- Credits a batch of rewards to one metric of one experiment, and logs them.
-- Reply: after Reply.OK and the claim, the event's note: a RewardStatus and the trial for each reward
--include _visitors
--include _amounts
local event, longest_mark_ms = TEXT_ARGUMENTS -- the event is '' if there is nothing to log
local preferences = TEXT_ARGUMENTS -- a variant's id for each reward that comes with no amount
local metric, since_ms, window_ms, delivery_ms, mark_ms, low, high, missing_reward, sign = NUMBER_ARGUMENTS
local adds_up, is_mean = FLAG_ARGUMENTS
local owner_suffix = metric == 0 and '' or string.char(metric) -- as in `keys.mark_owner`

-- While marks load after metrics were changed, `unmarked` has two times and then those metrics' positions.
-- Trials decided between those times may have rewards whose marks or sums Redis does not have yet.
local unmarked, narrowing, lowest, highest = unpack(redis.call('HMGET', counts, 'unmarked', 'narrowing', 'lowest', 'highest'))
local function awaits_marks(decided_at_ms)
  local first_ms, last_ms, widened = string.match(unmarked, '(%S+) (%S+)(.*)')
  if not is_listed(metric, widened .. ' ') then return false end
  return tonumber(first_ms) <= decided_at_ms and decided_at_ms <= tonumber(last_ms)
end

-- The rule is that of `Metric.is_in_time`.
local function is_late_by(window, delivery, decided_at_ms, occurred_at_ms)
  local closes_ms = decided_at_ms + window
  return now_ms > closes_ms and ((occurred_at_ms or now_ms) > closes_ms or now_ms > closes_ms + delivery)
end

-- While a change that narrows this metric is being checked, `limits` is what it would allow: a `loading.Limits`.
local limits = narrowing and cmsgpack.unpack(narrowing)[metric]
local function would_not_fit(owner, decided_at_ms, occurred_at_ms, amount)
  if now_ms > limits.until_ms then return false end
  if adds_up and not is_mean then amount = amount + (redis.call('HGET', sums, owner) or 0) end
  return amount < limits.low or amount > limits.high
    or is_late_by(limits.window_ms, limits.delivery_ms, decided_at_ms, occurred_at_ms)
end

local added_by_cell, least, most = {}, math.huge, -math.huge -- what this call adds to the counts and the extremes

-- Adds a trial with this excess, and this many events of a mean, to `added_by_cell`. `times` -1 takes it away.
local function count(trial, excess, event_count, times)
  local cell = cell_of(trial)
  local added = added_by_cell[cell] or {rewarded = 0, total = 0, squares = 0, events = 0, products = 0, event_squares = 0}
  added.rewarded = added.rewarded + times
  added.total = added.total + times * excess
  added.squares = added.squares + times * excess * excess
  added.events = added.events + times * event_count
  added.products = added.products + times * event_count * excess
  added.event_squares = added.event_squares + times * event_count * event_count
  added_by_cell[cell] = added
end

-- Adds a reward to its trial, and counts the trial's new outcome in place of the old, as `Metric.outcome` has it.
local function add(trial, owner, amount)
  if is_mean then amount = math.min(math.max(amount, low), high) end
  local before, sum, rewards = nil, amount, 1
  if adds_up then
    before = tonumber(redis.call('HGET', sums, owner) or '')
    sum = amount + (before or 0)
    redis.call('HSET', sums, owner, in_full(sum))
    rewards = redis.call('HINCRBY', sums, owner .. Text.REWARD_COUNT_SUFFIX, 1)
  end
  if metric > 0 then return end -- the policy reads only the main metric
  local excess = sign * (math.min(math.max(is_mean and amount or sum, low), high) - missing_reward)
  least, most = math.min(least, excess), math.max(most, excess)
  if is_mean then
    if before then count(trial, sign * (before - missing_reward * (rewards - 1)), rewards - 1, -1) end
    count(trial, sign * (sum - missing_reward * rewards), rewards, 1)
  else
    if before then count(trial, sign * (math.min(math.max(before, low), high) - missing_reward), 0, -1) end
    count(trial, excess, 0, 1)
  end
end

-- Counts a reward, unless it is late, a repeat or one too many. Returns its RewardStatus.
local function count_once(trial, decided_at_ms, occurred_at_ms, amount, event_mark, is_by_user)
  local owner = nonce_of(trial) .. owner_suffix
  local mark = owner .. event_mark
  local is_late = is_late_by(window_ms, delivery_ms, decided_at_ms, occurred_at_ms)
  if is_late and tonumber(redis.call('ZSCORE', marks, mark) or 0) <= now_ms then return RewardStatus.LATE end
  if adds_up and tonumber(redis.call('HGET', sums, owner .. Text.REWARD_COUNT_SUFFIX) or 0) >= Number.MAX_REWARDS then
    return redis.call('ZSCORE', marks, mark) and RewardStatus.REPEAT or RewardStatus.TOO_MANY
  end
  if limits and would_not_fit(owner, decided_at_ms, occurred_at_ms, amount) and not redis.call('ZSCORE', marks, mark) then
    return RewardStatus.CHANGING
  end
  if is_late or redis.call('ZADD', marks, 'NX', decided_at_ms + mark_ms, mark) == 0 then
    return (is_by_user or adds_up) and RewardStatus.REPEAT or RewardStatus.DUPLICATE
  end
  add(trial, owner, amount)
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
-- `ids` is described at `expose`.
local function credit(trial, is_by_user, ids, amount, preferred, occurred_at_ms, event_mark)
  local decided_at_ms, refusal = time_of(trial), nil
  if occurred_at_ms then
    -- A time in whole seconds may have been truncated, so it stands for the end of that second.
    local leeway_ms = (occurred_at_ms % 1000 == 0 and 999 or 0) + (is_by_user and 0 or Number.CLOCK_ERROR_MS)
    if occurred_at_ms + leeway_ms < decided_at_ms then return RewardStatus.EARLY end
  end
  if rivals ~= '' then amount, refusal = judge_pair(trial, amount, preferred) end
  if refusal then return refusal end
  if not is_by_user and is_deferred(trial) then
    local exposure = decisions().expose(trial, Change.EXPOSED_BY_REWARD, ids)
    if exposure ~= RewardStatus.COUNTED and exposure ~= RewardStatus.DUPLICATE then return exposure end
  end
  if decided_at_ms < since_ms then return RewardStatus.NOT_COVERED end
  if unmarked and awaits_marks(decided_at_ms) then return RewardStatus.CHANGING end
  return count_once(trial, decided_at_ms, occurred_at_ms, amount, event_mark, is_by_user)
end

-- Forgets some of the marks that have expired, with their sums. A few go at each call, so that none blocks.
local function forget_old_marks(limit)
  local old = redis.call('ZRANGEBYSCORE', marks, '-inf', now_ms, 'LIMIT', '0', limit)
  if #old > 0 then redis.call('ZREM', marks, unpack(old)) end
  for _, mark in ipairs(old) do
    if #mark > Size.EVENT_HASH then -- it ends with a `keys.event_mark`, so its trial has a sum
      local owner = string.sub(mark, 1, #mark - Size.EVENT_HASH)
      redis.call('HDEL', sums, owner, owner .. Text.REWARD_COUNT_SUFFIX)
    end
  end
end

local notes, preferences_read, any_marked = {}, 0, false
-- A target is a person's joined hashes, or else the assignment in a decision id, which may be as in expose.lua.
for target, amount, occurred_at_ms, event_mark in ITEMS do
  local trial, ids, waiting, preferred = target, '', nil, nil
  local is_by_user = #target % Size.USER_HASH == 0
  if target == '' then
    trial = nil
  elseif is_by_user then
    trial, waiting = decisions().find(target)
  elseif #target > Size.DEFERRED then
    trial, ids = string.sub(target, 1, Size.DEFERRED), string.sub(target, Size.DEFERRED + 1)
  end
  if amount == '' then
    preferences_read = preferences_read + 1
    preferred = string.byte(preferences, preferences_read)
  end
  if trial then
    local status = credit(trial, is_by_user, ids, tonumber(amount), preferred, tonumber(occurred_at_ms), event_mark)
    any_marked = any_marked or status == RewardStatus.COUNTED
    notes[#notes + 1] = status .. trial_of(trial)
  elseif waiting then
    redis.call('ZADD', marks, now_ms + Number.JUST_BEFORE_MS, decisions().refusal_mark(waiting))
    any_marked = true
    notes[#notes + 1] = RewardStatus.UNEXPOSED .. trial_of(waiting)
  else
    notes[#notes + 1] = RewardStatus.NOT_ENROLLED .. string.rep('\0', Size.TRIAL)
  end
end

local note = table.concat(notes)
log_changes() -- first, so that SQL has a trial before its reward
local claim = event ~= '' and log(events, token, event, note) or ''
for cell, added in pairs(added_by_cell) do
  local rewarded, total, squares = Count.REWARDED .. cell, Count.TOTAL .. cell, Count.SQUARES .. cell
  local held = redis.call('HMGET', counts, rewarded, total, squares)
  redis.call(
    'HSET', counts, rewarded, in_full((held[1] or 0) + added.rewarded),
    total, in_full((held[2] or 0) + added.total), squares, in_full((held[3] or 0) + added.squares)
  )
  if is_mean then
    local products = Count.PRODUCTS .. cell
    redis.call('HSET', counts, products, in_full((redis.call('HGET', counts, products) or 0) + added.products))
    redis.call('HINCRBY', counts, Count.EVENTS .. cell, added.events)
    redis.call('HINCRBY', counts, Count.EVENT_SQUARES .. cell, added.event_squares)
  end
end
if next(added_by_cell) then
  if not lowest or least < tonumber(lowest) then redis.call('HSET', counts, 'lowest', in_full(least)) end
  if not highest or most > tonumber(highest) then redis.call('HSET', counts, 'highest', in_full(most)) end
  redis.call('HINCRBY', counts, 'revision', '1')
end
if any_marked then
  -- Keep all marks while a wider window loads, since it may prolong them. PEXPIRE clears them once rewards stop.
  if not unmarked then forget_old_marks(2 * #notes + 100) end
  redis.call('PEXPIRE', marks, longest_mark_ms)
  if adds_up then redis.call('PEXPIRE', sums, longest_mark_ms) end
end
return {Reply.OK, claim, note}
