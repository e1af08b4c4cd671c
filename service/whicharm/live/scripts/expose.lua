-- Turns deferred decisions into trials.
-- Reply: after Reply.OK and the claim, a RewardStatus for each
--include _visitors
local statuses = {}
for deferred in ITEMS do
  statuses[#statuses + 1] = decisions().expose(deferred, Change.EXPOSED)
end
local claim = log_changes() or #statuses > 0 and claim_earlier_events(events, token) or ''
return {Reply.OK, claim, table.concat(statuses)}
