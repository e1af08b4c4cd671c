-- Reads the bytes of an assignment. Each Span comes from model/trial.py. A cell is a variant's id and a stratum.
local function cell_of(assignment) return string.sub(assignment, Span.CELL) end
local function nonce_of(assignment) return string.sub(assignment, Span.NONCE) end
local function position_of(assignment) return string.sub(assignment, Span.POSITION) end
local function trial_of(assignment) return string.sub(assignment, Span.TRIAL) end
local function is_deferred(assignment) return #assignment == Size.DEFERRED end

local function has_user(deferred)
  local _, low = string.byte(deferred, Span.DEFERRED)
  return low == Number.WITH_USER
end

local function time_of(assignment)
  local a, b, c, d, e, f, g, h = string.byte(assignment, Span.DECIDED_AT_MS)
  return a * 2^56 + b * 2^48 + c * 2^40 + d * 2^32 + e * 2^24 + f * 2^16 + g * 2^8 + h
end

-- Returns the ids of the variant and of its rival. `rivals` has a byte for each stratum from number 1, which is
-- that stratum's rival. It is empty if the strata have none, and the rival is then nil.
local function variants_of(assignment, rivals)
  local high, low, stratum = string.byte(assignment, Span.CELL)
  return high * 256 + low, (string.byte(rivals, stratum))
end
