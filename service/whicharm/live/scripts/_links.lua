-- The hash `links` has an entry for each linked id: its Role, then a device's account, or an account's devices in order.
--include _ids

-- Redis fits a field of up to 14 bytes in half the memory that a whole hash takes.
local function field_of(id) return string.sub(id, 1, 14) end

local function entry_of(links, id)
  local entry = redis.call('HGET', links, field_of(id))
  if entry then return string.sub(entry, 1, 1), string.sub(entry, 2) end
end

-- Links a device, given the account's entry. A placeholder keeps no list of its devices.
local function add_link(links, account, role, devices, device)
  redis.call('HSET', links, field_of(device), Role.DEVICE .. account)
  if role == Role.PLACEHOLDER then return end
  local has_room = #(devices or '') < Number.MAX_DEVICES * Size.USER_HASH
  redis.call('HSET', links, field_of(account), has_room and Role.ACCOUNT .. (devices or '') .. device or Role.PLACEHOLDER)
end
