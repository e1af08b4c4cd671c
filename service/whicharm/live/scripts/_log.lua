-- Where Redis can fail over, an entry in the stream is a claim: the worker must have it confirmed before it answers.
-- The entry's token says whether that is so.
local function is_claim(token) return string.sub(token, 1, #Text.NEEDS_RECEIPT) == Text.NEEDS_RECEIPT end

-- Appends an event to the stream. Returns the entry's cursor if the entry is a claim, and otherwise ''.
local function log(events, token, event, note)
  local id = redis.call('XADD', events, '*', 'token', token, 'event', event, 'note', note)
  return is_claim(token) and id .. ' ' .. token or ''
end

-- Logs a marker, whose confirmation also covers all earlier events. Returns its cursor, or '' if no claim is needed.
local function claim_earlier_events(events, token)
  return is_claim(token) and log(events, token, Text.MARKER, '') or ''
end
