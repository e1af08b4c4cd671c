-- Returns 1 if a shard can count decisions.
local status = unpack(KEYS)
if redis.call('HEXISTS', status, 'ready') == 0 then return 0 end
redis.call('HSETNX', status, 'ready', 1) -- changes nothing, but a full or read-only Redis refuses it
return 1
