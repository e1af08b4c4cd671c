-- Links devices to accounts.
-- ARGV: after those of _visitors, the hashes of each user and device
-- Reply: 'changed'; or {'ok', '', a claim or ''}
--include _visitors
for i = 9, #ARGV do find(i - 9, ARGV[i]) end
return {'ok', '', log_changes() or is_claim(token) and log(events, token) or ''}
