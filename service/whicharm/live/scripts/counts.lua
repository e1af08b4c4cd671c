-- Returns an experiment's counts, and the last event that they include.
-- KEYS: events, then the experiment's own
-- Reply: the stream's last id or '', the counts, how many users, linked devices, exposures and holders of draws
local events, counts, users, _, _, devices, exposed, draws = unpack(KEYS)
local last = redis.call('XREVRANGE', events, '+', '-', 'COUNT', 1)[1]
return {
  last and last[1] or '', redis.call('HGETALL', counts),
  redis.call('HLEN', users), redis.call('SCARD', devices), redis.call('SCARD', exposed), redis.call('HLEN', draws),
}
