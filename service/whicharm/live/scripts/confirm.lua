-- Returns the state of each claim. A WAIT on the same connection then covers those that are in the stream.
-- KEYS: status, stamps, events, receipts
-- ARGV: each claim's cursor; none to ask of the claims that this connection has just made
-- Reply: a letter for each: 's' in SQL; 'e' in the stream; 'q' in the stream of a new primary, which may lack
--        events that SQL has, so that only SQL can confirm it; 'g' gone
--include _entries
--include _primary
local status, stamps, events, receipts = unpack(KEYS)
local is_checked = redis.call('HGET', status, 'primary') == primary() and redis.call('EXISTS', stamps) == 1
if #ARGV == 0 then return is_checked and 'e' or 'q' end
local states = {}
for i, cursor in ipairs(ARGV) do
  states[i] = redis.call('ZSCORE', receipts, cursor) and 's'
    or holds(events, cursor) and (is_checked and 'e' or 'q') or 'g'
end
-- WAIT covers only what precedes this connection's last write. So make one that changes nothing and skips the disk.
redis.set_repl(redis.REPL_REPLICA)
redis.call('HSET', status, 'wait', '')
redis.call('HDEL', status, 'wait')
return table.concat(states)
