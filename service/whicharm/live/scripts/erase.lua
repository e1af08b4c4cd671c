-- Forgets a user in a shard's experiments. The event has the history do so after all earlier events.
-- KEYS: events, then each experiment's users
-- ARGV: user hash, token, event
for i = 2, #KEYS do redis.call('HDEL', KEYS[i], ARGV[1]) end
redis.call('XADD', KEYS[1], '*', 'token', ARGV[2], 'event', ARGV[3], 'note', '')
