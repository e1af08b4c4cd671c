-- Who holds which deferred decision. The hash `draws` has each holder's decision.
-- The sorted set `draw_order` has the decision's position followed by the holder, to find a decision's holder.
-- It needs _assignment.lua.

local function add_holder(draws, draw_order, id, deferred)
  redis.call('HSET', draws, id, deferred)
  redis.call('ZADD', draw_order, 0, position_of(deferred) .. id)
end

local function holder_of(draw_order, deferred)
  local position = position_of(deferred)
  local highest = position .. string.rep('\255', Size.USER_HASH)
  local member = redis.call('ZRANGEBYLEX', draw_order, '[' .. position, '[' .. highest)[1]
  return member and string.sub(member, #position + 1)
end

-- Takes a deferred decision from its holder. Returns the holder, if it had one.
local function release(draws, draw_order, deferred)
  local id = holder_of(draw_order, deferred)
  if id then
    redis.call('HDEL', draws, id)
    redis.call('ZREM', draw_order, position_of(deferred) .. id)
  end
  return id
end
