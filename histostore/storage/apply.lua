-- Apply one batch to one shard, exactly once. docs/storage.rst describes the bytes.
--
-- KEYS: the writer's guard, the shard's state, its damage list, then the batch's own keys in
--       the order in which this script takes them.
-- ARGV: the batch's sequence number, the last number known to be applied, the batch as JSON.
-- Returns the damage met, as a list.

local FORMAT, HEADER_BYTES, STEPS_PER_BLOCK, DAMAGE_ENTRIES = 1, 5, 120, 100
local guard, state, damage = KEYS[1], KEYS[2], KEYS[3]

local function is_wrong_type(reply)
  return type(reply) == 'table' and reply.err and reply.err:find('WRONGTYPE', 1, true)
end

-- BITFIELD counts as a write. A server that is full or read-only, or that denies the command,
-- refuses here, before anything has changed.
local stored = redis.pcall('BITFIELD', guard, 'GET', 'i64', 0, 'GET', 'i64', 64)
if stored.err and not is_wrong_type(stored) then return stored end

-- A guard holds its number and the negative, so that a damaged one cannot swallow batches. The
-- writer's own count stands in for a guard that is damaged, evicted or lost in a failover.
local guarded = not stored.err and stored[1] == -stored[2] and stored[1] or 0
local sequence, applied = tonumber(ARGV[1]), math.max(guarded, tonumber(ARGV[2]))
if sequence <= applied then return {} end
if sequence > applied + 1 then return redis.error_reply('TRYLATER an earlier batch comes first') end

local batch = cjson.decode(ARGV[3])
local now = tonumber(redis.call('TIME')[1])
redis.call('SET', guard, struct.pack('>i8i8', sequence, -sequence), 'EX', batch.guard_seconds)

local found, subject = {}, ''
local function report(reason)
  found[#found + 1] = reason .. ' ' .. subject
end

-- Run a command, replacing a key that holds something of another type.
local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if is_wrong_type(reply) then
    report('type')
    redis.call('DEL', key)
    return redis.call(command, key, ...)
  end
  if type(reply) == 'table' and reply.err then error(reply) end
  return reply
end

-- Return a block's format, row count, spill count and steps; nothing if it must start afresh.
local function read_header(key, row_bytes)
  local length = call('STRLEN', key)
  if length == 0 then return end
  local head = redis.call('GETRANGE', key, 0, HEADER_BYTES + STEPS_PER_BLOCK - 1)
  local format, rows, spills_high, spills_low = head:byte(1, 4)
  if format > FORMAT then return format end
  if format == FORMAT and rows and length == HEADER_BYTES + rows * (1 + row_bytes) then
    return format, rows, spills_high * 256 + spills_low,
      head:sub(HEADER_BYTES + 1, HEADER_BYTES + rows)
  end
  report('size')
end

-- An empty block. It says how far back the series' last block is, so that readers miss it.
local function new_block(group, tier, entry, number)
  local blocks_back = 0
  local last_at = tonumber(call('ZSCORE', group.index_key, entry))
  if last_at then
    blocks_back = number - math.floor(last_at / (tier.step * STEPS_PER_BLOCK))
    local explained = found[#found] == 'size ' .. subject or found[#found] == 'type ' .. subject
    if blocks_back == 0 and last_at + tier.retention > now and not explained then report('gone') end
    if blocks_back < 0 or blocks_back > 255 then blocks_back = 0 end
  end
  return string.char(FORMAT, 0, 0, 0, blocks_back)
end

-- SET allocates exactly. BITFIELD, growing a string, would double it.
local function insert_row(key, block, step, row_bytes, expires_at)
  local rows, before = block:byte(2), 0
  while before < rows and block:byte(HEADER_BYTES + before + 1) < step do before = before + 1 end
  local split = HEADER_BYTES + rows + before * row_bytes
  redis.call('SET', key, string.char(FORMAT, rows + 1) .. block:sub(3, HEADER_BYTES + before)
    .. string.char(step) .. block:sub(HEADER_BYTES + before + 1, split)
    .. string.rep('\0', row_bytes) .. block:sub(split + 1), 'EXAT', expires_at)
  return before + 1
end

-- Fields are {type, bit offset, amount, position}. Amounts stay text: Lua's numbers would round.
local function add_to_row(key, first_bit, sums, maxima)
  local arguments, n = {'BITFIELD', key, 'OVERFLOW', 'FAIL'}, 4
  local function increment(field, amount)
    arguments[n + 1], arguments[n + 2] = 'INCRBY', field[1]
    arguments[n + 3], arguments[n + 4] = first_bit + field[2], amount
    n = n + 4
  end
  for _, field in ipairs(sums) do increment(field, field[3]) end
  arguments[n + 1], arguments[n + 2], n = 'OVERFLOW', 'SAT', n + 2
  -- Subtracting down to zero at most, then adding back, leaves the greater value.
  for _, field in ipairs(maxima) do
    increment(field, '-' .. field[3])
    increment(field, field[3])
  end
  return redis.call(unpack(arguments))
end

local function spill(key, spill_key, spills, step, sums, results, expires_at)
  local spilled = false
  for i, field in ipairs(sums) do
    if not results[i] then
      if not spilled and call('HLEN', spill_key) < spills then report('gone') end
      redis.call('HINCRBY', spill_key, step .. ':' .. field[4], field[3])
      spilled = true
    end
  end
  if spilled then
    redis.call('BITFIELD', key, 'SET', 'u16', 16, redis.call('HLEN', spill_key))
    redis.call('EXPIREAT', spill_key, expires_at)
  end
end

local function add_to_tier(group, tier, row, key, spill_key)
  local entry, at, sums, maxima = unpack(row)
  local steps = math.floor(at / tier.step)
  local number, step = math.floor(steps / STEPS_PER_BLOCK), steps % STEPS_PER_BLOCK
  if (steps + 1) * tier.step + tier.retention <= now then return end

  local format, rows, spills, directory = read_header(key, group.row_bytes)
  if format and format > FORMAT then return report('newer') end
  rows, spills, directory = rows or 0, spills or 0, directory or ''
  local last_step = math.max(step, directory:byte(-1) or 0)
  local expires_at = (number * STEPS_PER_BLOCK + last_step + 1) * tier.step + tier.retention

  local position = directory:find(string.char(step), 1, true)
  if not position then
    local block = format and redis.call('GET', key) or new_block(group, tier, entry, number)
    position, rows = insert_row(key, block, step, group.row_bytes, expires_at), rows + 1
    if not format then redis.call('DEL', spill_key) end
    if spills > 0 then redis.call('EXPIREAT', spill_key, expires_at) end
  end
  local first_bit = (HEADER_BYTES + rows + (position - 1) * group.row_bytes) * 8
  spill(key, spill_key, spills, step, sums, add_to_row(key, first_bit, sums, maxima), expires_at)
end

local function add_to_totals(group, row, key)
  local length = call('STRLEN', key)
  if length ~= group.totals_bytes then
    local last_at = tonumber(call('ZSCORE', group.index_key, row[1]))
    if length > 0 or (last_at and last_at + group.totals_seconds > now + 3600) then
      report('totals')
    end
    redis.call('SET', key, string.rep('\0', group.totals_bytes))
  end
  local arguments, n = {'BITFIELD', key, 'OVERFLOW', 'SAT'}, 4
  for _, field in ipairs(row[3]) do
    arguments[n + 1], arguments[n + 2] = 'INCRBY', 'i64'
    arguments[n + 3], arguments[n + 4] = '#' .. field[4], field[3]
    n = n + 4
  end
  redis.call(unpack(arguments))
  redis.call('EXPIRE', key, group.totals_seconds)
end

local function open_index(group)
  local field = 'written_at:' .. group.table
  local written_at = tonumber(call('HGET', state, field))
  if written_at and written_at + group.index_seconds > now + 3600
    and redis.call('EXISTS', group.index_key) == 0 then
    report('index')
  end
  redis.call('HSET', state, field, now)
  call('ZREMRANGEBYSCORE', group.index_key, '-inf', now - group.index_seconds)
end

local function add_event(event, key)
  local at, text, cap, expires_at = unpack(event)
  call('ZADD', key, at, text)
  redis.call('ZREMRANGEBYRANK', key, 0, -cap - 1)
  redis.call('EXPIREAT', key, expires_at)
end

-- Lua cannot roll back, so from here on a fault costs only its own step.
local function attempt(step, ...)
  if not pcall(step, ...) then report('refused') end
end

local taken = 3
local function next_key()
  taken = taken + 1
  return KEYS[taken]
end

for _, group in ipairs(batch.groups) do
  group.index_key, subject = next_key(), group.table .. ' '
  attempt(open_index, group)
  for _, row in ipairs(group.rows) do
    subject = group.table .. ' ' .. row[1]
    for _, tier in ipairs(group.tiers) do
      attempt(add_to_tier, group, tier, row, next_key(), next_key())
    end
    if group.totals_bytes > 0 then attempt(add_to_totals, group, row, next_key()) end
    attempt(call, 'ZADD', group.index_key, 'GT', row[2], row[1])
  end
  attempt(redis.call, 'EXPIRE', group.index_key, group.index_seconds)
end

subject = 'notes '
for _, event in ipairs(batch.events) do attempt(add_event, event, next_key()) end

subject = 'state '
attempt(call, 'HSETNX', state, 'format', FORMAT)
attempt(redis.call, 'HSET', state, batch.settings, now)
attempt(redis.call, 'EXPIRE', state, batch.state_seconds)
if #found > 0 then
  pcall(function()
    for i = 1, #found do call('ZADD', damage, now, found[i]) end
    redis.call('ZREMRANGEBYRANK', damage, 0, -DAMAGE_ENTRIES - 1)
    redis.call('EXPIRE', damage, batch.state_seconds)
  end)
end
return found
