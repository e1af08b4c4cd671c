-- Forgets a user in a shard's experiments. The event makes the writer do the same in SQL, in stream order.
-- KEYS: events, then each experiment's users, devices, draws and draw_order
-- ARGV: user hash, token, event
--include _log
--include _draws
for i = 2, #KEYS, 4 do
  redis.call('HDEL', KEYS[i], ARGV[1])
  redis.call('SREM', KEYS[i + 1], ARGV[1])
  local draw = redis.call('HGET', KEYS[i + 2], ARGV[1])
  if draw then release(KEYS[i + 2], KEYS[i + 3], draw) end
end
log(KEYS[1], ARGV[2], ARGV[3])
