-- Makes a shard refuse calls whose ids have not been resolved. Returns a claim or ''.
--include _log
local stamps, events, has_links = unpack(KEYS)
local token = TEXT_ARGUMENTS
if redis.call('EXISTS', has_links) == 0 then
  redis.call('DEL', has_links) -- changes nothing, but deleting first lets this run on a full Redis
  redis.call('SET', has_links, '')
end
-- A shard that serves nothing needs no claim: the writer tells it again before it publishes anything there.
return redis.call('EXISTS', stamps) == 1 and claim_earlier_events(events, token) or ''
