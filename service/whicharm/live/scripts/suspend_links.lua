-- Stops the links from being read or made until they are loaded again.
local status, stamps, loads = unpack(KEYS)
redis.call('UNLINK', stamps, loads)
redis.call('HDEL', status, 'revision') -- so that the writer loads them
