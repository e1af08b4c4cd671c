-- Trims the stream through the cursor that SQL has committed.
-- A cursor that Redis has never seen means that Redis or SQL was rolled back, by a failover or a restore.
-- Reply: the shard's revision, '' if it has none; or an error if the shard has another installation or format
--include _entries
--include _log
local status, stamps, events, loads = unpack(KEYS)
-- `primary` is the primary's replication id. It is given only with the shard's SQL lock.
local installation, sql_cursor, primary = TEXT_ARGUMENTS
local has_lock = FLAG_ARGUMENTS
local owner, format, cursor, revision, checked_primary =
  unpack(redis.call('HMGET', status, 'installation', 'format', 'cursor', 'revision', 'primary'))
if owner and owner ~= installation then return redis.error_reply('FOREIGN installation') end
if format and format ~= Text.FORMAT then return redis.error_reply('FORMAT it holds the data of another release') end

local function time_in(a_cursor) return tonumber(string.match(a_cursor or '', '^%d+')) or 0 end

-- Cleans the stream of a new primary that lags SQL. Entries that SQL has would undo an erasure if they were stored
-- again. Later claims may depend on events that this primary lacks, and were never confirmed to a caller.
local function drop_stored_and_unconfirmed()
  redis.call('XTRIM', events, 'MINID', id_in(sql_cursor))
  for _, entry in ipairs(redis.call('XRANGE', events, '-', '+')) do
    if is_claim(fields_of(entry).token or '') then redis.call('XDEL', events, entry[1]) end
  end
end

-- Stops the shard's decisions until the writer has loaded it again.
local function close()
  redis.call('UNLINK', stamps, status, loads)
  local is_new_primary = checked_primary and checked_primary ~= primary
  if is_new_primary and sql_cursor ~= 'start' and time_in(cursor) <= time_in(sql_cursor) then
    drop_stored_and_unconfirmed()
  end
  redis.call('HSET', status, 'installation', installation, 'format', Text.FORMAT, 'cursor', sql_cursor)
end

-- Each branch deletes first, since a full Redis lets a script go on once it has written.
if cursor ~= sql_cursor then
  if not (cursor and holds(events, sql_cursor)) then
    if has_lock then close() end
    return ''
  end
  redis.call('XTRIM', events, 'MINID', id_in(sql_cursor))
  redis.call('XDEL', events, id_in(sql_cursor))
  redis.call('HSET', status, 'cursor', sql_cursor)
end
-- Under the lock the cursor is the latest. So this primary lacks nothing, and its replicas may confirm claims.
if has_lock and checked_primary ~= primary then
  redis.call('HDEL', status, 'primary')
  redis.call('HSET', status, 'primary', primary)
end
return revision or ''
