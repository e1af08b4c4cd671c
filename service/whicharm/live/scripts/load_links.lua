-- Adds a page of links, or of placeholders, which come with no device. Adding the same twice changes nothing.
-- Returns 1; or 0 if the stored progress is not `before`, since Redis has then lost part of the load.
--include _links
local status, stamps, loads, links = unpack(KEYS)
local before, after = TEXT_ARGUMENTS -- `before` is '' at the start, and `after` at the end
if redis.call('HEXISTS', status, 'cursor') == 0 or (redis.call('HGET', loads, 'links') or '') ~= before then return 0 end
if before == '' then redis.call('UNLINK', links) end
for account, device in ITEMS do
  if device == '' then
    redis.call('HSET', links, field_of(account), Role.PLACEHOLDER)
  elseif redis.call('HEXISTS', links, field_of(device)) == 0 then
    local role, devices = entry_of(links, account)
    add_link(links, account, role, devices, device)
  end
end
if after == '' then
  redis.call('HDEL', loads, 'links')
  redis.call('HSET', stamps, 'links', 'loaded')
else
  redis.call('HSET', loads, 'links', after)
end
return 1
