-- Adds some of an experiment's state. Adding the same twice changes nothing.
--include _load_step
--include _assignment
--include _deferred
local part = TEXT_ARGUMENTS -- the name of the field of a `Page` that the items are from
local add = ({
  users = function(id, assignment) redis.call('HSETNX', users, id, assignment) end,
  marks = function(mark, forget_at_ms) redis.call('ZADD', marks, 'GT', forget_at_ms, mark) end,
  sums = function(owner, amount) redis.call('HSET', sums, owner, amount) end,
  exposed = function(nonce) redis.call('SADD', exposed, nonce) end,
  draws = function(id, deferred)
    if redis.call('HEXISTS', draws, id) == 0 then add_holder(draws, draw_order, id, deferred) end
  end,
})[part]
for field, value in ITEMS do
  add(field, value)
end
move_on()
return 1
