-- Returns roughly how many bytes of events wait for the writer.
-- KEYS: events
local usage = redis.pcall('MEMORY', 'USAGE', KEYS[1])
return type(usage) == 'number' and usage or 0
