-- A link can overtake a call that has resolved its ids and is on its way to choose.lua. The sorted set `aliases` lets
-- that script notice. A member is an id followed by another of its person's, and its score is when they were resolved.
-- It needs _ids.lua.

-- Pairs each of a person's other ids with their first.
local function add_aliases(aliases, resolved_at, ids)
  for other = 2, #ids do redis.call('ZADD', aliases, resolved_at, ids[other] .. ids[1]) end
end

-- They are needed only for as long as a call can be on its way.
local function trim_aliases(aliases)
  local kept, kept_ms = 2000, 10000
  redis.call('ZREMRANGEBYRANK', aliases, 0, -kept - 1)
  redis.call('PEXPIRE', aliases, kept_ms)
end
