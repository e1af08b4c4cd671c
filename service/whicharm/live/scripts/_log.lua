-- Appends a script's event to the stream. A token that starts with 'r' means that Redis can fail over: the entry
-- is then a claim, which the caller must get confirmed before it answers.
local function is_claim(token) return string.sub(token, 1, 1) == 'r' end

-- Returns the entry's cursor if it is a claim, and else ''. Without an event, it logs a Marker.
local function log(events, token, event, note)
  local id = redis.call('XADD', events, '*', 'token', token, 'event', event or '\145\4', 'note', note or '')
  return is_claim(token) and id .. ' ' .. token or ''
end
