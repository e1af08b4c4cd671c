-- Counts the trials of one experiment's batch, and logs them. A person who has a decision keeps it.
-- Reply: as in _visitors.lua, or {Reply.STALE, '', the hash `counts`} if the worker's epoch has ended;
--        after Reply.OK and the claim, a Had for each visit, and the earlier assignment of each that had one
--include _visitors
-- The epoch ends at this many trials; or sooner, if `revision` is given and a reward, snapshot or model has raised it.
local ends_at_trials = NUMBER_ARGUMENTS -- nil for no check
-- `statuses` has a VisitStatus for each visit, which holds unless its user has a decision already.
local revision, event, statuses = TEXT_ARGUMENTS

if ends_at_trials then
  local current = redis.call('HMGET', counts, 'trials', 'revision')
  local trials, current_revision = current[1] or '0', current[2] or '0'
  if tonumber(trials) >= ends_at_trials or (revision ~= '' and revision ~= current_revision) then
    return {Reply.STALE, '', redis.call('HGETALL', counts)}
  end
end

-- A link made since `resolved_at` may have given a visitor a decision, here or in the layer, by an id that this call lacks.
local has_new_aliases = false
local later = resolved_at ~= '' and redis.call('ZRANGEBYSCORE', aliases, '(' .. resolved_at, '+inf') or {}
if #later > 0 then
  local ids_of = {}
  for ids, _, _ in ITEMS do
    ids_of[string.sub(ids, 1, Size.USER_HASH)] = ids
  end
  for _, alias in ipairs(later) do
    local ids = ids_of[string.sub(alias, 1, Size.USER_HASH)]
    if ids and not string.find(ids, string.sub(alias, Size.USER_HASH + 1), 1, true) then return {Reply.UNRESOLVED} end
  end
end

-- Returns a Had and the person's earlier assignment. If they had none, their first id is given any proposal.
-- Their deferred decision is exposed only if its variant is listed in `exposable`, as ' 0 2 ' ('' for any).
local function visit(place, ids, status, proposal, exposable)
  local trial, deferred = decisions().find(ids)
  if trial then return Had.TRIAL, trial end
  if deferred then
    local variant, rival = variants_of(deferred, rivals)
    local may_expose = exposable == '' or (is_listed(variant, exposable) and is_listed(rival or variant, exposable))
    local exposure = may_expose and decisions().expose(deferred, Change.EXPOSED, '')
    return exposure == RewardStatus.COUNTED and Had.DEFERRED_NOW_EXPOSED or Had.DEFERRED, deferred
  end
  if proposal == '' then return Had.NOTHING end
  local each_id = decisions().split_ids(ids)
  if status == VisitStatus.NEW_TRIAL then
    redis.call('HSET', users, each_id[1], proposal)
  else
    decisions().hold(place, each_id[1], proposal)
  end
  decisions().add_aliases(aliases, resolved_at, each_id)
  has_new_aliases = has_new_aliases or #each_id > 1
  return Had.NOTHING
end

local had, earlier, note, trials_by_cell = {}, {}, {}, {}
local place, new_trials, has_news = 0, 0, false
for ids, proposal, exposable in ITEMS do
  local status = string.sub(statuses, place + 1, place + 1)
  local what, assignment = Had.NOTHING, nil
  if status == VisitStatus.NEW_TRIAL and #ids == Size.USER_HASH and not any_deferred_is_held() then
    -- The usual case, a user with no link and no deferred decision, takes one command.
    if redis.call('HSETNX', users, ids, proposal) == 0 then
      what, assignment = Had.TRIAL, redis.call('HGET', users, ids)
    end
  elseif ids ~= '' then
    what, assignment = visit(place, ids, status, proposal, exposable)
  end
  place = place + 1
  had[place] = what
  if assignment then
    earlier[#earlier + 1] = assignment
    if proposal ~= '' then note[#note + 1] = VisitStatus.RETURNING end
  elseif status ~= VisitStatus.EXCLUDED then
    note[#note + 1] = status
    has_news = true -- a deferred decision is logged too, since its trial will refer to the event's allocation
    if status == VisitStatus.NEW_TRIAL then
      local cell = cell_of(proposal)
      trials_by_cell[cell] = (trials_by_cell[cell] or 0) + 1
      new_trials = new_trials + 1
    end
  end
end

local claim = has_news and log(events, token, event, table.concat(note))
claim = log_changes() or claim or #earlier > 0 and claim_earlier_events(events, token) or ''
if new_trials > 0 then
  for cell, trials in pairs(trials_by_cell) do redis.call('HINCRBY', counts, Count.TRIALS .. cell, trials) end
  redis.call('HINCRBY', counts, 'trials', new_trials)
end
if has_new_aliases then decisions().trim_aliases(aliases) end
return {Reply.OK, claim, table.concat(had), earlier}
