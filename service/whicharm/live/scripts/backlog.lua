-- Returns roughly how many bytes of events wait for the writer.
local events = unpack(KEYS)
local usage = redis.pcall('MEMORY', 'USAGE', events)
return type(usage) == 'number' and usage or 0
