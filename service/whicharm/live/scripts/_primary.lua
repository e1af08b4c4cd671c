-- Returns this server's replication id, which changes when a replica is promoted; '' if INFO is refused.
local function primary()
  local said = redis.pcall('INFO', 'replication')
  return type(said) == 'string' and string.match(said, 'master_replid:(%x+)') or ''
end
