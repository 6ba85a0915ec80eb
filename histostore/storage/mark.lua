-- Mark a deploy, unless its label is already marked within a minute.
--
-- KEYS: the marks; for a worker that reports its release, also that release's key.
-- ARGV: the instant, the label, how long marks are kept; with a release, how long a report
--       lasts and whether this one may make a mark.
-- Returns 1 if a mark was made.

local marks, release = KEYS[1], KEYS[2]
local at, label, keep_seconds = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])

if release then
  local known = redis.call('EXISTS', release) == 1
  redis.call('SET', release, '1', 'EX', ARGV[4])
  if known or ARGV[5] == '0' then return 0 end
end

local near = redis.pcall('ZRANGEBYSCORE', marks, at - 60, at + 60)
if near.err then
  if not near.err:find('WRONGTYPE', 1, true) then return near end
  redis.call('DEL', marks)
end
for _, mark in ipairs(near) do
  if mark:match('^%S+ (.*)$') == label then return 0 end
end

local now = tonumber(redis.call('TIME')[1])
redis.call('ZADD', marks, ARGV[1], ARGV[1] .. ' ' .. label)
redis.call('ZREMRANGEBYSCORE', marks, '-inf', now - keep_seconds)
redis.call('EXPIRE', marks, keep_seconds + 3600)
return 1
