-- Counts the trials of one experiment's batch, and logs them.
-- KEYS: stamps, events, counts, users
-- ARGV: name, stamp, trials at which the epoch ends, evidence it needs ('' for any), token, event,
--       then for each visit a user hash ('' for none) and an assignment. An assignment of '' (excluded),
--       'l' (past the rate limit) or 'p' (a placeholder id) only looks the user up
-- Reply: 'changed'; {'stale', counts}; or {'ok', {each user's earlier assignment, or ''}, a claim or ''}
--include _log
local stamps, events, counts, users = unpack(KEYS)
if redis.call('HGET', stamps, ARGV[1]) ~= ARGV[2] then return {'changed'} end

if ARGV[3] ~= '' then
  local now = redis.call('HMGET', counts, 'trials', 'revision')
  local trials, revision = now[1] or '0', now[2] or '0'
  if tonumber(trials) >= tonumber(ARGV[3]) or (ARGV[4] ~= '' and ARGV[4] ~= trials .. ' ' .. revision) then
    return {'stale', redis.call('HGETALL', counts)}
  end
end

local earlier, note, added, total, barred, any_earlier = {}, {}, {}, 0, '', false
for i = 7, #ARGV, 2 do
  local user, assignment, n = ARGV[i], ARGV[i + 1], #earlier + 1
  if #assignment <= 1 then
    earlier[n] = user ~= '' and redis.call('HGET', users, user) or ''
    if earlier[n] == '' then barred = barred .. assignment end
  elseif user == '' or redis.call('HSETNX', users, user, assignment) == 1 then
    local cell = string.sub(assignment, 1, 3)
    added[cell], total = (added[cell] or 0) + 1, total + 1
    earlier[n], note[#note + 1] = '', 'n'
  else
    earlier[n], note[#note + 1] = redis.call('HGET', users, user), 's'
  end
  any_earlier = any_earlier or earlier[n] ~= ''
end

local claim = ''
if total + #barred > 0 then
  claim = log(events, ARGV[5], ARGV[6], table.concat(note) .. barred)
elseif any_earlier and is_claim(ARGV[5]) then
  claim = log(events, ARGV[5])
end
if total > 0 then
  for cell, trials in pairs(added) do redis.call('HINCRBY', counts, 'T' .. cell, trials) end
  redis.call('HINCRBY', counts, 'trials', total)
end
return {'ok', earlier, claim}
