-- Credits the rewards of one experiment's batch, and logs them.
-- KEYS: stamps, events, counts, users, marks
-- ARGV: name, stamp, now, window and mark lifetime in ms, token, event,
--       then a trial or a user hash, and a rescaled reward, for each reward
-- Reply: 'changed'; or {'ok', a status byte and the trial for each reward}
local stamps, events, counts, users, marks = unpack(KEYS)
if redis.call('HGET', stamps, ARGV[1]) ~= ARGV[2] then return {'changed'} end
local now, window, lifetime = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

local note, sums, logged = {}, {}, false
local function add(field, amount) sums[field] = (sums[field] or 0) + amount end

for i = 8, #ARGV, 2 do
  local trial, reward, status = ARGV[i], tonumber(ARGV[i + 1]), 'u'
  local by_user = #trial == 16
  if by_user then trial = redis.call('HGET', users, trial) end
  if trial then
    local decided = 0
    for place = 4, 11 do decided = decided * 256 + string.byte(trial, place) end
    if now > decided + window then
      status, logged = 'l', true
    elseif redis.call('ZADD', marks, 'NX', decided + lifetime, string.sub(trial, 12, 19)) == 0 then
      status, logged = by_user and 'r' or 'd', logged or not by_user
    else
      local cell = string.sub(trial, 1, 3)
      add('R' .. cell, 1)
      add('S' .. cell, reward)
      add('Q' .. cell, reward * reward)
      status, logged = 'c', true
    end
  end
  note[#note + 1] = status .. string.sub(trial or string.rep('\0', 19), 1, 19)
end

local items = #note
note = table.concat(note)
if logged then redis.call('XADD', events, '*', 'token', ARGV[6], 'event', ARGV[7], 'note', note) end
if next(sums) then
  for field, amount in pairs(sums) do redis.call('HINCRBYFLOAT', counts, field, amount) end
  redis.call('HINCRBY', counts, 'revision', 1)
  -- Old marks go a few at a time, so that no call blocks; the key's expiry takes the last ones.
  local old = math.min(redis.call('ZCOUNT', marks, '-inf', now), 2 * items + 100)
  if old > 0 then redis.call('ZREMRANGEBYRANK', marks, 0, old - 1) end
  redis.call('PEXPIRE', marks, lifetime)
end
return {'ok', note}
