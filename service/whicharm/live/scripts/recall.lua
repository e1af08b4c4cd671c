-- Looks up one user in many experiments of a shard, and enrols them in none.
-- KEYS: status, then each experiment's users
-- ARGV: user hash
-- Reply: {the shard's revision, then the place and assignment of each one found}; {} while it is loading
local status = redis.call('HMGET', KEYS[1], 'ready', 'revision')
if not status[1] then return {} end
local reply = {status[2] or ''}
for i = 2, #KEYS do
  local assignment = redis.call('HGET', KEYS[i], ARGV[1])
  if assignment then
    reply[#reply + 1] = i - 2
    reply[#reply + 1] = assignment
  end
end
return reply
