-- Returns an experiment's counts, and the last event that they include.
-- Reply: the stream's last id or '', the hash `counts`, then the fields of a `VisitorCounts`
local events, counts, users, marks, sums, exposed, draws = unpack(KEYS)
local last = redis.call('XREVRANGE', events, '+', '-', 'COUNT', 1)[1]
return {
  last and last[1] or '', redis.call('HGETALL', counts),
  redis.call('HLEN', users), redis.call('SCARD', exposed), redis.call('HLEN', draws),
}
