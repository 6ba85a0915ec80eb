-- Mark a deploy, unless its label is already marked within a minute.
--
-- KEYS: the marks.
-- ARGV: the instant (up to 0, it counts from now), the label, how long marks are kept, and 1 for a
--       change of release. That repeats only the latest mark, whatever its age: a quick rollback is
--       a deploy of its own.
-- Returns 1 if a mark was made.

local marks = KEYS[1]
local at, label, keep_seconds = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local is_release = ARGV[4] == '1'
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
if at <= 0 then at = now + at end

local near = redis.pcall('ZRANGEBYSCORE', marks, is_release and '-inf' or at - 60, at + 60)
if near.err then
  if not near.err:find('WRONGTYPE', 1, true) then return near end
  redis.call('DEL', marks)
end
for position = is_release and math.max(#near, 1) or 1, #near do
  if near[position]:match('^%S+ (.*)$') == label then return 0 end
end

local score = string.format('%.3f', at)
redis.call('ZADD', marks, score, score .. ' ' .. label)
redis.call('ZREMRANGEBYSCORE', marks, '-inf', now - keep_seconds)
redis.call('EXPIRE', marks, keep_seconds + 3600)
return 1
