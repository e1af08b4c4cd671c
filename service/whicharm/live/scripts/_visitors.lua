-- The start of each script that acts on one experiment's visitors. It checks the worker's stamp.
-- Reply of such a script: {Reply.CHANGED}; {Reply.UNRESOLVED} if the ids must be resolved anew; or {Reply.OK, a claim or '', ...}
local stamps, events, has_links, counts, users, marks, sums, exposed, draws, draw_order, aliases = unpack(KEYS)
-- `disabled` lists variant ids, as ' 1 4 ' or 'all but 7 8 '. `rivals` is described at `variants_of` in _assignment.lua.
local name, stamp, token, disabled, rivals, visitors_event = TEXT_ARGUMENTS
if redis.call('HGET', stamps, name) ~= stamp then return {Reply.CHANGED} end
local resolved_at = TEXT_ARGUMENTS -- as resolve.lua gave it; '' from a worker that knows of no links
if resolved_at == '' and redis.call('EXISTS', has_links) == 1 then return {Reply.UNRESOLVED} end
local now_ms, exposure_window_ms = NUMBER_ARGUMENTS
local is_running = FLAG_ARGUMENTS
--include _log
--include _assignment

local changes = {} -- the note of each Change, for SQL to mirror

-- Logs the changes, and returns what `log` does. Returns false if there are none.
local function log_changes()
  return #changes > 0 and log(events, token, visitors_event, table.concat(changes))
end

local function is_listed(variant, list) return string.find(list, ' ' .. variant .. ' ', 1, true) end

local is_any_held -- nil until Redis has been asked
local function any_deferred_is_held()
  if is_any_held == nil then is_any_held = redis.call('EXISTS', draws) == 1 end
  return is_any_held
end

-- Redis creates a script's functions anew at each call. Those of _decisions.lua are many, and most calls need none,
-- so they are created on first use.
local created
local function decisions()
  if created then return created end
  --include _decisions
  created = {
    split_ids = split_ids, find = find, hold = hold, drop = drop, expose = expose, refusal_mark = refusal_mark,
    add_aliases = add_aliases, trim_aliases = trim_aliases,
  }
  return created
end
