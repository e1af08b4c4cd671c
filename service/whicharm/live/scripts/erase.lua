-- Forgets some ids in a shard's experiments. The event makes the writer do the same in SQL, in stream order.
-- KEYS: events, then each experiment's users, draws, draw_order and aliases
--include _log
--include _assignment
--include _deferred
--include _ids
local events = KEYS[1]
local token, event = TEXT_ARGUMENTS
local ids, is_erased = {}, {}
for id in ITEMS do
  ids[#ids + 1], is_erased[id] = id, true
end

local function erase_in(users, draws, draw_order, aliases)
  redis.call('HDEL', users, unpack(ids))
  for _, alias in ipairs(redis.call('ZRANGE', aliases, 0, -1)) do
    local id, first = unpack(split_ids(alias))
    if is_erased[id] or is_erased[first] then redis.call('ZREM', aliases, alias) end
  end
  if redis.call('EXISTS', draws) == 0 then return end
  for _, id in ipairs(ids) do
    local deferred = redis.call('HGET', draws, id)
    if deferred then release(draws, draw_order, deferred) end
  end
end

for first = 2, #KEYS, 4 do erase_in(unpack(KEYS, first, first + 3)) end
log(events, token, event, '')
