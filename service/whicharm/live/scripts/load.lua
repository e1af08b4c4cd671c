-- Adds a page of an experiment's users, marks and sums.
-- ARGV: after those of _load_step, how many users and marks; then a field and a value for each user, mark and sum
-- Reply: 1, or 0 if Redis lost part of the load
--include _load_step
local first_mark = 8 + 2 * ARGV[6]
local first_sum = first_mark + 2 * ARGV[7]
for i = 8, first_mark - 1, 2 do redis.call('HSET', users, ARGV[i], ARGV[i + 1]) end
for i = first_mark, first_sum - 1, 2 do redis.call('ZADD', marks, 'GT', ARGV[i + 1], ARGV[i]) end
for i = first_sum, #ARGV, 2 do redis.call('HSET', sums, ARGV[i], ARGV[i + 1]) end
return move_on()
