-- Makes deferred decisions trials.
-- ARGV: after those of _visitors, each draw
-- Reply: 'changed'; or {'ok', a status byte for each, a claim or ''}
--include _visitors
local statuses = {}
for i = 9, #ARGV do statuses[i - 8] = expose(ARGV[i], 'x') end
return {'ok', table.concat(statuses), log_changes() or #ARGV > 8 and is_claim(token) and log(events, token) or ''}
