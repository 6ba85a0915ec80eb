-- The inbox, where batches wait to be folded into rows. docs/storage.rst describes the protocol.
--
-- KEYS: the inbox's state, its batches, the damage list; for `add`, the writer's guard.
-- ARGV: the action, then what it needs. Times are microseconds by this server's clock.
-- Returns the time, whether the turn to fold is free, the state, and any damage met, as one string.
-- Every flush runs this, mostly on cold caches, where packed numbers cost much less than text.

local STATE, ADD, GUARD = '>i8i8i8i8i8i8', '>i8i8i8i8i8', '>i8i8'
local LEASE, MAX_SKEW, MAX_ROWS, NEVER = 1e6, 120e6, 200000, 1e15
local KEEP_SECONDS, GUARD_SECONDS, DAMAGE_ENTRIES = '2592000', '21600', 100
local state, batches, damage, action = KEYS[1], KEYS[2], KEYS[3], ARGV[1]

-- Run a command, replacing a key that holds something of another type. An error is a table.
local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) == 'table' and reply.err:find('WRONGTYPE', 1, true) then
    redis.call('DEL', key)
    return redis.pcall(command, key, ...)
  end
  return reply
end

local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]
-- `next_interval` is the shortest among the batches that came after the latest fold began.
local head, last, rows, interval, next_interval, leased_until = 0, 0, 0, NEVER, NEVER, 0
local stored = call('GET', state)
if type(stored) == 'table' then return stored end
if stored and #stored == 48 then
  head, last, rows, interval, next_interval, leased_until = struct.unpack(STATE, stored)
end
local is_free = leased_until < now or leased_until > now + LEASE
local is_changed, found = false, nil

if action == 'add' then
  local guard = KEYS[4]
  local sequence, applied, writer_now, batch_rows, batch_interval = struct.unpack(ADD, ARGV[2])
  -- A guard holds its number and the negative, so that a damaged one cannot swallow batches. The
  -- writer's own count stands in for a guard that is damaged, evicted or lost in a failover.
  local guarded = call('GET', guard)
  if guarded and #guarded == 16 then
    local number, negative = struct.unpack(GUARD, guarded)
    if number == -negative and number > applied then applied = number end
  end
  if sequence > applied + 1 then return redis.error_reply('TRYLATER an earlier batch comes first') end
  if sequence > applied then
    if rows >= MAX_ROWS then return redis.error_reply('TRYLATER the inbox is full') end
    -- A server that is full or read-only refuses this first write, with nothing changed.
    redis.call('SET', guard, struct.pack(GUARD, sequence, -sequence), 'EX', GUARD_SECONDS)
    if writer_now > now + MAX_SKEW then found = 'ahead state ' .. ARGV[4] end
    if writer_now < now - MAX_SKEW then found = 'behind state ' .. ARGV[4] end
    -- The state outlives the rows, so without it the batches confirmed before are gone too.
    if last == 0 and applied > 0 then found = 'lost state ' end
    last = now > last and now or last + 1
    local reply = call('ZADD', batches, last, ARGV[3])
    if type(reply) == 'table' then
      redis.call('SET', guard, struct.pack(GUARD, applied, -applied), 'EX', GUARD_SECONDS)
      return reply
    end
    redis.pcall('EXPIRE', batches, KEEP_SECONDS)
    if batch_interval < interval then interval = batch_interval end
    if batch_interval < next_interval then next_interval = batch_interval end
    rows, is_changed = rows + batch_rows, true
  end
elseif action == 'take' then
  -- The lease only spares work: two who fold at once still count nothing twice.
  is_free = is_free and head == tonumber(ARGV[2])
  if is_free then
    last, next_interval, leased_until, is_changed = math.max(last, now), NEVER, now + LEASE, true
  end
elseif action == 'renew' and head == tonumber(ARGV[2]) then
  leased_until, is_changed = now + LEASE, true
elseif action == 'trim' and head == tonumber(ARGV[2]) then
  local folded_to, folded_rows, missing_rows, is_whole = unpack(ARGV, 3)
  local reply = call('ZREMRANGEBYSCORE', batches, '-inf', folded_to)
  if type(reply) == 'table' then return reply end
  head, rows, leased_until = tonumber(folded_to), math.max(rows - folded_rows, 0), 0
  last, is_free, is_changed = math.max(last, head), true, true
  if is_whole == '1' then interval = next_interval end
  if missing_rows ~= '0' then found = 'gone state ' end
end

stored = struct.pack(STATE, head, last, rows, interval, next_interval, leased_until)
if is_changed then redis.call('SET', state, stored, 'EX', KEEP_SECONDS) end
if found then
  call('ZADD', damage, clock[1], found)
  redis.pcall('ZREMRANGEBYRANK', damage, 0, -DAMAGE_ENTRIES - 1)
  redis.pcall('EXPIRE', damage, KEEP_SECONDS)
end
return struct.pack('>i8B', now, is_free and 1 or 0) .. stored .. (found or '')
