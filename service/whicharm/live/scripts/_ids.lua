-- Splits users' hashes that are joined in one string.
local function split_ids(joined)
  local ids = {}
  for start = 1, #joined, Size.USER_HASH do ids[#ids + 1] = string.sub(joined, start, start + Size.USER_HASH - 1) end
  return ids
end
