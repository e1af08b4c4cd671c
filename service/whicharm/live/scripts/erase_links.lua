-- Forgets the links of some ids. The event makes the writer do the same in SQL, in stream order.
--include _log
--include _links
local events, links = unpack(KEYS)
local token, event = TEXT_ARGUMENTS

local function remove_device(account, device)
  local role, devices = entry_of(links, account)
  if role ~= Role.ACCOUNT then return end
  local kept = {}
  for _, each in ipairs(split_ids(devices)) do
    if each ~= device then kept[#kept + 1] = each end
  end
  redis.call('HDEL', links, field_of(account))
  if #kept > 0 then redis.call('HSET', links, field_of(account), role .. table.concat(kept)) end
end

for id in ITEMS do
  local role, others = entry_of(links, id)
  redis.call('HDEL', links, field_of(id)) -- deleting first lets this run on a full Redis
  if role == Role.DEVICE then remove_device(others, id) end
  for _, device in ipairs(role == Role.ACCOUNT and split_ids(others) or {}) do
    redis.call('HDEL', links, field_of(device))
  end
end
log(events, token, event, '')
