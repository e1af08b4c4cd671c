-- Adds a page of an experiment's state.
-- ARGV: after those of _load_step, for each part of a `Page`: how many items, then a field and a value for each
-- Reply: 1, or 0 if Redis lost part of the load
--include _load_step
local at = 6
for _, add in ipairs({
  function(id, assignment) redis.call('HSETNX', users, id, assignment) end, -- a device's own trial came first
  function(mark, score) redis.call('ZADD', marks, 'GT', score, mark) end,
  function(owner, amount) redis.call('HSET', sums, owner, amount) end,
  function(id) redis.call('SADD', devices, id) end,
  function(nonce) redis.call('SADD', exposed, nonce) end,
  function(id, held)
    if redis.call('HSETNX', draws, id, held) == 1 then redis.call('ZADD', draw_order, 0, string.sub(held, 4, 19) .. id) end
  end,
}) do
  local last = at + 2 * ARGV[at]
  for i = at + 1, last, 2 do add(ARGV[i], ARGV[i + 1]) end
  at = last + 1
end
return move_on()
