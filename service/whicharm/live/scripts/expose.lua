-- Turns deferred decisions into trials. An item is a decision, followed by any hashes of its holder's person.
-- Reply: after Reply.OK and the claim, a RewardStatus for each
--include _visitors
local statuses = {}
for target in ITEMS do
  local deferred, ids = string.sub(target, 1, Size.DEFERRED), string.sub(target, Size.DEFERRED + 1)
  statuses[#statuses + 1] = decisions().expose(deferred, Change.EXPOSED, ids)
end
local claim = log_changes() or #statuses > 0 and claim_earlier_events(events, token) or ''
return {Reply.OK, claim, table.concat(statuses)}
