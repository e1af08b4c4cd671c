-- Links devices to accounts.
--include _visitors
local place = 0
for ids in ITEMS do
  decisions().find_and_link(place, ids)
  place = place + 1
end
return {Reply.OK, log_changes() or claim_earlier_events(events, token)}
