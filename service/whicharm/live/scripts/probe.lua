-- Returns 1 if a shard can count decisions.
-- KEYS: status
if redis.call('HEXISTS', KEYS[1], 'ready') == 0 then return 0 end
redis.call('HSETNX', KEYS[1], 'ready', 1) -- changes nothing, but a full or read-only Redis refuses it
return 1
