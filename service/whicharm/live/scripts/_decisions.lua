-- Part of _visitors.lua: finds a user's decision, links a device to an account, and exposes deferred decisions.
--include _deferred

-- Records a Change for SQL to mirror. `place` is the index, from 0, of the item whose user or device it concerns.
local function note_change(change, assignment, place)
  local place_bytes = string.char(math.floor((place or 0) / 256), (place or 0) % 256)
  changes[#changes + 1] = change .. place_bytes .. assignment .. string.rep('\0', Size.DEFERRED - #assignment)
end

-- `ids` is a user's hash, followed by a device's if there is one.
local function split_ids(ids) return string.sub(ids, 1, Size.USER_HASH), string.sub(ids, Size.USER_HASH + 1) end

local function has_expired(deferred) return time_of(deferred) < now_ms - exposure_window_ms end

local function hold(place, id, deferred, change)
  add_holder(draws, draw_order, id, deferred, change == Change.DEVICE_JOINS_DEFERRED and HeldBy.DEVICE or HeldBy.USER)
  note_change(change, deferred, place)
  is_any_held = true
end

local function drop(deferred)
  release(draws, draw_order, deferred)
  note_change(Change.DROPPED, deferred)
end

-- Returns an id's deferred decision and its HeldBy. If the decision has expired, drops it and returns nothing.
local function deferred_of(id)
  local held = any_deferred_is_held() and redis.call('HGET', draws, id)
  if not held then return end
  local deferred, held_by = split_held(held)
  if not has_expired(deferred) then return deferred, held_by end
  drop(deferred)
end

-- Links a device to an account's trial. A device that has a trial of its own keeps that one.
local function link(place, device, trial)
  redis.call('HSETNX', users, device, trial)
  redis.call('SADD', devices, device)
  note_change(Change.DEVICE_JOINS_TRIAL, trial, place)
end

-- Returns a device's trial, its deferred decision, and whether it is already linked to an account.
local function find_device(device)
  local trial = redis.call('HGET', users, device)
  if trial then return trial, nil, redis.call('SISMEMBER', devices, device) == 1 end
  local deferred, held_by = deferred_of(device)
  return nil, deferred, held_by == HeldBy.DEVICE
end

-- Links the user and the device in `ids`, and returns the trial or else the deferred decision that they share.
-- The third result is the device, unless there is none or it was already linked to an account.
local function find_and_link(place, ids)
  local user, device = split_ids(ids)
  local trial = redis.call('HGET', users, user)
  local deferred = not trial and deferred_of(user)
  if device == '' then return trial, deferred end
  local device_trial, device_deferred, is_linked = find_device(device)
  if is_linked then return trial, deferred end

  if device_trial and not trial then
    if deferred then drop(deferred) end
    trial, deferred = device_trial, nil
    redis.call('HSET', users, user, trial)
    note_change(Change.USER_JOINS_TRIAL, trial, place)
  elseif device_deferred and not (trial or deferred) then
    deferred = device_deferred
    hold(place, user, deferred, Change.USER_JOINS_DEFERRED)
  elseif device_deferred and device_deferred ~= deferred then
    drop(device_deferred)
  end
  if trial then
    link(place, device, trial)
  elseif deferred then
    hold(place, device, deferred, Change.DEVICE_JOINS_DEFERRED)
  end
  return trial, deferred, device
end

local function is_disabled(variant) return (is_listed(variant, disabled) ~= nil) == (string.sub(disabled, 1, 1) == ' ') end

-- Turns a deferred decision into a trial, at most once, and records `change` for SQL. Returns a RewardStatus.
local function expose(deferred, change)
  if redis.call('SISMEMBER', exposed, nonce_of(deferred)) == 1 then return RewardStatus.DUPLICATE end
  local variant, rival = variants_of(deferred, rivals)
  if not is_running or is_disabled(variant) or (rival and is_disabled(rival)) then
    return RewardStatus.NOT_SERVED
  end
  if has_expired(deferred) then return RewardStatus.EXPIRED end
  local holders = has_user(deferred) and release(draws, draw_order, deferred) or {}
  if has_user(deferred) and not next(holders) then return RewardStatus.WITHDRAWN end
  for id in pairs(holders) do
    if redis.call('HEXISTS', users, id) == 1 then -- they got a trial while Redis had lost their deferred decision
      note_change(Change.DROPPED, deferred)
      return RewardStatus.WITHDRAWN
    end
  end
  for id, held_by in pairs(holders) do
    redis.call('HSET', users, id, deferred)
    if held_by == HeldBy.DEVICE then redis.call('SADD', devices, id) end
  end
  redis.call('SADD', exposed, nonce_of(deferred))
  redis.call('HINCRBY', counts, Count.TRIALS .. cell_of(deferred), 1)
  redis.call('HINCRBY', counts, 'trials', 1)
  note_change(change, deferred)
  return RewardStatus.COUNTED
end
