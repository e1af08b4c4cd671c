-- Who holds which deferred decision. The hash `draws` has each holder's decision, followed by a HeldBy.
-- The sorted set `draw_order` has the decision's position followed by the holder, to find a decision's holders.
-- It needs _assignment.lua.

local function add_holder(draws, draw_order, id, deferred, held_by)
  redis.call('HSET', draws, id, deferred .. held_by)
  redis.call('ZADD', draw_order, 0, position_of(deferred) .. id)
end

-- Splits a value of `draws` into the deferred decision and its HeldBy.
local function split_held(held) return string.sub(held, 1, Size.DEFERRED), string.sub(held, Size.DEFERRED + 1) end

-- Takes a deferred decision from all who hold it. Returns a table from each holder's hash to its HeldBy.
local function release(draws, draw_order, deferred)
  local position, holders = position_of(deferred), {}
  local highest = position .. string.rep('\255', Size.USER_HASH)
  for _, member in ipairs(redis.call('ZRANGEBYLEX', draw_order, '[' .. position, '[' .. highest)) do
    local id = string.sub(member, #position + 1)
    local _, held_by = split_held(redis.call('HGET', draws, id))
    holders[id] = held_by
    redis.call('HDEL', draws, id)
    redis.call('ZREM', draw_order, member)
  end
  return holders
end
