-- Store a queue's reading, that a worker has come or come back, or that its end is known;
-- by this server's clock.
--
-- KEYS: the index and the entry; then what the action needs.
-- ARGV: the action, the entry's id; then what the action needs. docs/storage.rst has the layout.

local DAMAGE_SECONDS = 2592000
local index, entry, action, id = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local now_text = clock[1] .. '.' .. ('00000' .. clock[2]):sub(-6)

local function add_scored(key, score, member, keep_seconds)
  local reply = redis.pcall('ZADD', key, score, member)
  if type(reply) == 'table' then
    if not reply.err:find('WRONGTYPE', 1, true) then error(reply) end
    redis.call('DEL', key)
    reply = redis.call('ZADD', key, score, member)
  end
  if reply == 1 then redis.call('ZREMRANGEBYSCORE', key, '-inf', now - keep_seconds) end
  redis.call('EXPIRE', key, keep_seconds)
end

-- Whether the index can take this queue. The oldest makes room once its reading has expired.
local function has_room(limit)
  local size = redis.pcall('ZCARD', index)
  if type(size) == 'table' or size < limit or redis.call('ZSCORE', index, id) then return true end
  local oldest = redis.call('ZRANGE', index, 0, 0)[1]
  return redis.call('EXISTS', entry:sub(1, -#id - 1) .. oldest) == 0 and redis.call('ZREM', index, oldest)
end

if action == 'join' then
  -- Its plain ZADD follows, which can neither mend the index nor remove workers that are long gone.
  local keep_seconds, cut_off_seconds = unpack(ARGV, 3)
  add_scored(index, clock[1] + 1, id, keep_seconds)
  -- A long member, though it is pruned at once, makes Redis index the set and not scan it each time.
  add_scored(index, 0, string.rep('-', 65), keep_seconds)
  if cut_off_seconds ~= '0' then
    redis.call('SET', entry, (now - cut_off_seconds) .. ' ' .. now_text, 'EX', keep_seconds)
  end
elseif action == 'explain' then
  -- The worker's next status, if there is one, replaces the "!" and the lines that are added.
  local stored, line = redis.pcall('GET', entry), ARGV[3]
  if type(stored) == 'string' then
    if not stored:find(line, 1, true) then stored = stored .. line end
    redis.call('SET', entry, stored:sub(1, 1) == '!' and stored or '!' .. stored, 'KEEPTTL')
  end
elseif action == 'queue' then
  local document, keep_seconds, index_seconds, depth, trend_seconds, trend_length, limit = unpack(ARGV, 3)
  if not has_room(tonumber(limit)) then return add_scored(KEYS[4], clock[1], 'queues state ', DAMAGE_SECONDS) end
  redis.call('SET', entry, now_text .. ' ' .. document, 'EX', keep_seconds)
  add_scored(index, now, id, index_seconds)
  add_scored(KEYS[3], now, now_text .. ' ' .. depth, trend_seconds)
  redis.call('ZREMRANGEBYRANK', KEYS[3], 0, -trend_length - 1)
end
