-- Hold or release a lock, or store what a check found while its lock is still held.
--
-- KEYS: the lock; then what the action needs.
-- ARGV: the action, the holder's token; then what the action needs.

local action, token, holder = ARGV[1], ARGV[2], redis.call('GET', KEYS[1])

if action == 'hold' then
  if holder and holder ~= token then return 0 end
  redis.call('SET', KEYS[1], token, 'EX', ARGV[3])
elseif holder ~= token then
  return 0
elseif action == 'release' then
  redis.call('DEL', KEYS[1])
elseif action == 'save' then
  local state, documents, index, gaps = unpack(KEYS, 2)
  local keep_seconds, oldest, most, gap, gap_end = unpack(ARGV, 4, 8)
  redis.call('SET', state, ARGV[3], 'EX', keep_seconds)
  for n = 9, #ARGV, 3 do
    redis.call('HSET', documents, ARGV[n], ARGV[n + 2])
    redis.call('ZADD', index, ARGV[n + 1], ARGV[n])
  end
  local expired = redis.call('ZRANGEBYSCORE', index, '-inf', oldest)
  for _, ids in ipairs({expired, redis.call('ZRANGE', index, 0, -most - 1)}) do
    for _, id in ipairs(ids) do
      redis.call('HDEL', documents, id)
      redis.call('ZREM', index, id)
    end
  end
  if gap ~= '' then redis.call('ZADD', gaps, gap_end, gap) end
  redis.call('ZREMRANGEBYSCORE', gaps, '-inf', oldest)
  for _, key in ipairs({documents, index, gaps}) do redis.call('EXPIRE', key, keep_seconds) end
end
return 1
