-- Looks up users in some experiments of a shard, and enrols them in none.
-- KEYS: status, stamps, events, then the hashes to look in: each experiment's `users`, and maybe its `draws`
-- Reply: {Reply.STALE, the revision or '', stamps}; or {Reply.OK, a claim or '', {{user, hash, assignment}}},
--        where `user` is an index into the items and `hash` into the hashes, both from 0
--include _log
local status, stamps, events = unpack(KEYS, 1, 3)
local first_hash = 4
local known_revision, token = TEXT_ARGUMENTS -- with a revision of '', any will do
local revision = redis.call('HGET', status, 'revision') or ''
if known_revision ~= '' and known_revision ~= revision then
  return {Reply.STALE, revision, redis.call('HGETALL', stamps)}
end

local found, place = {}, 0
for user in ITEMS do
  if user ~= '' then
    for key = first_hash, #KEYS do
      local assignment = redis.call('HGET', KEYS[key], user)
      if assignment then found[#found + 1] = {place, key - first_hash, assignment} end
    end
  end
  place = place + 1
end
-- Finding nothing is a claim too, since a new primary may lack a trial that SQL has.
local has_looked = place > 0 and #KEYS >= first_hash
return {Reply.OK, has_looked and claim_earlier_events(events, token) or '', found}
