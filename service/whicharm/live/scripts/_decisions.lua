-- Part of _visitors.lua: finds a person's decision, and exposes deferred decisions.
--include _ids
--include _aliases
--include _deferred

-- Records a Change for SQL to mirror. `place` is the index, from 0, of the item whose user it concerns.
local function note_change(change, assignment, place)
  local place_bytes = string.char(math.floor((place or 0) / 256), (place or 0) % 256)
  changes[#changes + 1] = change .. place_bytes .. assignment
end

local function has_expired(deferred) return time_of(deferred) < now_ms - exposure_window_ms end

local function hold(place, id, deferred)
  add_holder(draws, draw_order, id, deferred)
  note_change(Change.NEW_DEFERRED, deferred, place)
  is_any_held = true
end

local function drop(deferred)
  release(draws, draw_order, deferred)
  note_change(Change.DROPPED, deferred)
end

-- `ids` is a person's joined hashes, in the order in which their decisions take precedence.
local function first_trial(ids)
  for _, trial in ipairs(redis.call('HMGET', users, unpack(split_ids(ids)))) do
    if trial then return trial end
  end
end

-- Returns a person's trial, or else nil and their deferred decision, if any. Drops those that have expired.
local function find(ids)
  local trial = first_trial(ids)
  if trial or not any_deferred_is_held() then return trial end
  for _, deferred in ipairs(redis.call('HMGET', draws, unpack(split_ids(ids)))) do
    if deferred and not has_expired(deferred) then return nil, deferred end
    if deferred then drop(deferred) end
  end
end

-- Among the reward marks, this one says that a reward by user has just found the decision unexposed.
local function refusal_mark(deferred) return nonce_of(deferred) .. '\255' end

local function is_disabled(variant)
  if string.sub(disabled, 1, 7) == 'all but' then return not is_listed(variant, disabled) end
  return is_listed(variant, disabled)
end

-- Turns a deferred decision into a trial, at most once, and records `change` for SQL. Returns a RewardStatus.
-- `ids` has the hashes of its holder's person, or is '' if the holder has no link.
local function expose(deferred, change, ids)
  if redis.call('SISMEMBER', exposed, nonce_of(deferred)) == 1 then return RewardStatus.DUPLICATE end
  local variant, rival = variants_of(deferred, rivals)
  if not is_running or is_disabled(variant) or (rival and is_disabled(rival)) then
    return RewardStatus.NOT_SERVED
  end
  if has_expired(deferred) then return RewardStatus.EXPIRED end
  if has_user(deferred) then
    local holder = release(draws, draw_order, deferred)
    if not holder then return RewardStatus.WITHDRAWN end
    if first_trial(holder .. ids) then
      note_change(Change.DROPPED, deferred)
      return RewardStatus.WITHDRAWN
    end
    redis.call('HSET', users, holder, deferred)
    if change == Change.EXPOSED and tonumber(redis.call('ZSCORE', marks, refusal_mark(deferred)) or 0) > now_ms then
      change = Change.EXPOSED_AFTER_REWARD
    end
  end
  redis.call('SADD', exposed, nonce_of(deferred))
  redis.call('HINCRBY', counts, Count.TRIALS .. cell_of(deferred), 1)
  redis.call('HINCRBY', counts, 'trials', 1)
  note_change(change, deferred)
  return RewardStatus.COUNTED
end
