-- Looks up people in some experiments of a shard, and enrols them in none. An item is a person's joined hashes.
-- KEYS: status, stamps, events, has_links, then the hashes to look in: each experiment's `users`, and maybe its `draws`;
--       then `alias_sets` experiments' `aliases`, to which the people are added
-- Reply: {Reply.STALE, the revision or '', stamps};
--        or {Reply.OK, a claim or '', 1 if the shard expects links, {{person, hash, assignment}}},
--        where `person` is an index into the items and `hash` into the hashes, both from 0
--include _log
--include _ids
--include _aliases
local status, stamps, events, has_links = unpack(KEYS, 1, 4)
local resolved_at = TEXT_ARGUMENTS
local alias_sets = NUMBER_ARGUMENTS
local first_hash, last_hash = 5, #KEYS - alias_sets
local known_revision, token = TEXT_ARGUMENTS -- with a revision of '', any will do
local revision = redis.call('HGET', status, 'revision') or ''
if known_revision ~= '' and known_revision ~= revision then
  return {Reply.STALE, revision, redis.call('HGETALL', stamps)}
end

local people, found = {}, {}
for ids in ITEMS do
  people[#people + 1] = split_ids(ids)
end
for key = first_hash, last_hash do
  for place, ids in ipairs(redis.call('EXISTS', KEYS[key]) == 1 and people or {}) do
    for _, id in ipairs(ids) do
      local assignment = redis.call('HGET', KEYS[key], id)
      if assignment then found[#found + 1] = {place - 1, key - first_hash, assignment} end
    end
  end
end
for key = last_hash + 1, #KEYS do
  for _, ids in ipairs(people) do add_aliases(KEYS[key], resolved_at, ids) end
  trim_aliases(KEYS[key])
end
-- Finding nothing is a claim too, since a new primary may lack a trial that SQL has.
local has_looked = #people > 0 and last_hash >= first_hash
return {Reply.OK, has_looked and claim_earlier_events(events, token) or '', redis.call('EXISTS', has_links), found}
