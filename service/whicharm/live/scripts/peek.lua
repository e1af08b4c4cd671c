-- Returns a shard's status, from which the writer sees whether it has work to do.
-- KEYS: status, events
-- Reply: installation, format, cursor, revision, entries waiting
local held = redis.call('HMGET', KEYS[1], 'installation', 'format', 'cursor', 'revision')
return {held[1] or '', held[2] or '', held[3] or '', held[4] or '', redis.call('XLEN', KEYS[2])}
