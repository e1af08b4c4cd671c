-- Returns the fields of a shard's `Status`, from which the writer sees whether it has work to do.
local status, events, has_links = unpack(KEYS)
local installation, format, cursor, revision =
  unpack(redis.call('HMGET', status, 'installation', 'format', 'cursor', 'revision'))
if format ~= Text.FORMAT then revision = '' end -- so that the writer visits the shard, and upgrades it
return {
  installation or '', format or '', cursor or '', revision or '',
  redis.call('XLEN', events), redis.call('EXISTS', has_links),
}
