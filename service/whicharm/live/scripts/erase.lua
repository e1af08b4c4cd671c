-- Forgets a user in a shard's experiments. The event makes the writer do the same in SQL, in stream order.
-- KEYS: events, then each experiment's users
-- ARGV: user hash, token, event
--include _log
for i = 2, #KEYS do redis.call('HDEL', KEYS[i], ARGV[1]) end
log(KEYS[1], ARGV[2], ARGV[3])
