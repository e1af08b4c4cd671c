-- Removes a deleted experiment, and leaves a tombstone for the workers that still know of it.
-- KEYS: experiments, loads, tombstone, then the experiment's own keys
-- ARGV: id, the tombstone's lifetime in seconds
redis.call('UNLINK', unpack(KEYS, 4)) -- deleting first lets this run on a full Redis
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
redis.call('SET', KEYS[3], '', 'EX', ARGV[2])
