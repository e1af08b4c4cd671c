-- Logs a worker's sums for one experiment, if Redis serves it.
--include _log
local stamps, events = unpack(KEYS)
local name, token, event = TEXT_ARGUMENTS
if (redis.call('HGET', stamps, name) or '') ~= '' then log(events, token, event, '') end
