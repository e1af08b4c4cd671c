-- Returns the hash of the user who holds each deferred decision, or '' if it does not wait for one.
--include _assignment
--include _deferred
local draw_order = unpack(KEYS)
local holders = {}
for deferred in ITEMS do
  holders[#holders + 1] = holder_of(draw_order, deferred) or ''
end
return holders
