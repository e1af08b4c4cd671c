-- Forgets deferred decisions whose window has closed.
--include _visitors
redis.call('HDEL', counts, '') -- changes nothing, but deleting first lets this run on a full Redis
for deferred in ITEMS do
  if redis.call('SISMEMBER', exposed, nonce_of(deferred)) == 0 then decisions().drop(deferred) end
end
log_changes()
return {Reply.OK, ''}
