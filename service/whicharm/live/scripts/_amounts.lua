-- Amounts are added in Lua and stored with all their digits. HINCRBYFLOAT would keep only 17 decimal places.
local function in_full(amount) return string.format('%.17g', amount) end
