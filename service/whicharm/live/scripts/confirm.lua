-- Returns the state of each claim. A WAIT on the same connection then covers those that are in the stream.
-- With no items it only names the checked primary, for claims that this connection has just made.
-- Reply: the replication id of the last primary that the writer found in step with SQL, or nil;
--        and a ClaimState for each claim
--include _entries
local status, stamps, events, receipts = unpack(KEYS)
local checked_primary = redis.call('EXISTS', stamps) == 1 and redis.call('HGET', status, 'primary')
local states = {}
for cursor in ITEMS do
  states[#states + 1] = redis.call('ZSCORE', receipts, cursor) and ClaimState.IN_SQL
    or holds(events, cursor) and ClaimState.IN_STREAM
    or ClaimState.GONE
end
if #states > 0 then
  -- WAIT covers only what precedes this connection's last write. So make one that changes nothing and skips the disk.
  redis.set_repl(redis.REPL_REPLICA)
  redis.call('HSET', status, 'wait', '')
  redis.call('HDEL', status, 'wait')
end
return {checked_primary, table.concat(states)}
