-- The hash `links` has an entry for each linked id: its Role, then a device's account, or an account's devices in order.
--include _ids
local function entry_of(links, id)
  local entry = redis.call('HGET', links, id)
  if entry then return string.sub(entry, 1, 1), string.sub(entry, 2) end
end

-- Links a device, given the account's entry. A placeholder keeps no list of its devices.
local function add_link(links, account, role, devices, device)
  redis.call('HSET', links, device, Role.DEVICE .. account)
  if role == Role.PLACEHOLDER then return end
  local has_room = #(devices or '') < Number.MAX_DEVICES * Size.USER_HASH
  redis.call('HSET', links, account, has_room and Role.ACCOUNT .. (devices or '') .. device or Role.PLACEHOLDER)
end
