-- Store a worker's status, dated by this server's clock. Every flush runs this, so it does little.
--
-- KEYS: the index of workers, and the worker's entry.
-- ARGV: the worker's id, its status, seconds to keep it, whole seconds until it counts as silent.

local index, id, keep_seconds = KEYS[1], ARGV[1], ARGV[3]
local clock = redis.call('TIME')
local now_text = clock[1] .. '.' .. ('00000' .. clock[2]):sub(-6)
redis.call('SET', KEYS[2], now_text .. ' ' .. ARGV[2], 'EX', keep_seconds)

-- A small sorted set parses all its scores at each ZADD, unless they are whole.
local silent_at = clock[1] + 1 + ARGV[4]
local reply = redis.pcall('ZADD', index, silent_at, id)
if reply ~= 0 then
  if reply ~= 1 and reply.err:find('WRONGTYPE', 1, true) then redis.call('DEL', index) end
  redis.call('ZADD', index, silent_at, id)
  redis.call('ZREMRANGEBYSCORE', index, '-inf', clock[1] - keep_seconds)
end
redis.call('EXPIRE', index, keep_seconds)
