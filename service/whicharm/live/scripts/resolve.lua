-- Makes the links that the items ask for, and then finds the person behind each.
-- An item is a user's hash, followed by a device's if the two are to be linked.
-- Reply: {Reply.LOADING}; {Reply.UNANNOUNCED} if a link must wait until every shard expects links; or
--        {Reply.OK, a claim or '', the time in microseconds, a person for each item}.
--        A person is an account followed by its devices, or '' for an id that has no link. It starts with
--        Role.PLACEHOLDER if the user is one, and the rest is then about the device.
--include _log
--include _links
local stamps, events, has_links, links = unpack(KEYS)
local token, event = TEXT_ARGUMENTS -- the event is '' if no item has a device
local is_announced = FLAG_ARGUMENTS
if redis.call('EXISTS', stamps) == 0 then return {Reply.LOADING} end

-- Returns whether it made a link. The rule is that of `history.links.add`.
local function link(account, device)
  local device_role, its_account = entry_of(links, device)
  if device_role and (device_role ~= Role.DEVICE or its_account == account) then return false end
  local role, devices = entry_of(links, account)
  if role == Role.DEVICE then return false end
  if device_role and (role == Role.PLACEHOLDER or entry_of(links, its_account) ~= Role.PLACEHOLDER) then return false end
  add_link(links, account, role, devices, device)
  return true
end

local function person_of(id)
  local role, others = entry_of(links, id)
  if not role then return '' end
  if role == Role.PLACEHOLDER then return role end
  if role == Role.ACCOUNT then return id .. others end
  local account_role, devices = entry_of(links, others)
  return account_role == Role.ACCOUNT and others .. devices or id
end

local claim
if event ~= '' then
  if redis.call('EXISTS', has_links) == 0 then
    if not is_announced then return {Reply.UNANNOUNCED} end
    redis.call('SET', has_links, '')
  end
  local note, is_any_new = {}, false
  for ids in ITEMS do
    if #ids > Size.USER_HASH then
      local is_new = link(unpack(split_ids(ids)))
      note[#note + 1] = is_new and LinkStatus.NEW or LinkStatus.UNCHANGED
      is_any_new = is_any_new or is_new
    end
  end
  claim = is_any_new and log(events, token, event, table.concat(note))
end

local people = {}
for ids in ITEMS do
  local person = person_of(string.sub(ids, 1, Size.USER_HASH))
  if person == Role.PLACEHOLDER and #ids > Size.USER_HASH then
    person = person .. person_of(string.sub(ids, Size.USER_HASH + 1))
  end
  people[#people + 1] = person
end
local now = redis.call('TIME')
-- Finding no link is a claim too, since a new primary may lack one that SQL has.
return {Reply.OK, claim or claim_earlier_events(events, token), now[1] .. string.format('%06d', now[2]), people}
