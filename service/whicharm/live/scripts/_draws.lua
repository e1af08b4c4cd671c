local DRAW_BYTES = 37

-- Takes a deferred decision from all who hold it. Returns their hashes, each with whether it is a device's.
local function release(draws, draw_order, draw)
  local position, holders = string.sub(draw, 4, 19), {}
  for _, member in ipairs(redis.call('ZRANGEBYLEX', draw_order, '[' .. position, '[' .. position .. string.rep('\255', 16))) do
    local id = string.sub(member, 17)
    holders[id] = string.sub(redis.call('HGET', draws, id), -1) == 'v'
    redis.call('HDEL', draws, id)
    redis.call('ZREM', draw_order, member)
  end
  return holders
end
