-- Apply one batch to one shard, exactly once. docs/storage.rst describes the bytes.
--
-- KEYS: the writer's guard, the shard's state, its damage list, then the batch's own keys in
--       the order in which this script takes them.
-- ARGV: the batch's sequence number, the last number known to be applied, the batch as JSON, and
--       optionally the writer's clock and its host as a JSON list.
-- Returns the damage met, as a list.

local FORMAT, HEADER_BYTES, STEPS_PER_BLOCK, DAMAGE_ENTRIES = 1, 5, 120, 100
local ID_LENGTH, SPARE_SERIES, MAX_SKEW_SECONDS = 12, 8, 120
local guard, state, damage = KEYS[1], KEYS[2], KEYS[3]

local function is_wrong_type(reply)
  return type(reply) == 'table' and reply.err and reply.err:find('WRONGTYPE', 1, true)
end

-- BITFIELD counts as a write. A server that is full or read-only, or that denies the command,
-- refuses here, before anything has changed.
local stored = redis.pcall('BITFIELD', guard, 'GET', 'i64', 0, 'GET', 'i64', 64, 'GET', 'u8', 128)
if stored.err and not is_wrong_type(stored) then return stored end

-- A guard holds its number and the negative, so that a damaged one cannot swallow batches. The
-- writer's own count stands in for a guard that is damaged, evicted or lost in a failover.
local guarded = not stored.err and stored[1] == -stored[2] and stored[1] or 0
local sequence, applied = tonumber(ARGV[1]), math.max(guarded, tonumber(ARGV[2]))
if sequence <= applied then return {} end
if sequence > applied + 1 then return redis.error_reply('TRYLATER an earlier batch comes first') end

local batch = cjson.decode(ARGV[3])
local now = tonumber(redis.call('TIME')[1])

local function set_guard(number, suffix)
  redis.call('SET', guard, struct.pack('>i8i8', number, -number) .. suffix, 'EX', batch.guard_seconds)
end

-- Lua cannot roll back, so a server must show that it runs every command before it gets a
-- writer's first batch, and again after it has refused one. The trial's key is the guard.
local function try_commands()
  for _, command in ipairs({
    {'DEL'}, {'SET', 'x'}, {'STRLEN'}, {'GET'}, {'GETRANGE', 0, 0}, {'EXISTS'}, {'DEL'},
    {'HSET', 0, 0}, {'HSETNX', 0, 0}, {'HINCRBY', 0, 1}, {'HGET', 0}, {'HLEN'}, {'DEL'},
    {'ZADD', 0, 0}, {'EXPIRE', 60}, {'EXPIREAT', now + 60}, {'ZSCORE', 0}, {'ZRANGEBYSCORE', 0, 0},
    {'ZREMRANGEBYRANK', 1, 1}, {'ZREMRANGEBYSCORE', 0, 0},
  }) do
    local reply = redis.pcall(command[1], guard, unpack(command, 2))
    if type(reply) == 'table' and reply.err then
      set_guard(applied, '\1')
      return redis.error_reply(reply.err .. ' (' .. command[1] .. ')')
    end
  end
end

local refusal = (applied == 0 or stored[3] == 1) and try_commands()
if refusal then return refusal end
set_guard(sequence, '')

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
local function new_block(tier, last_at, number)
  local blocks_back = 0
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
    .. string.rep('\0', row_bytes) .. block:sub(split + 1), 'EX', expires_at - now)
  return before + 1
end

-- Fields are {type, bit offset, amount, position}. Amounts stay text: Lua's numbers would round.
local function add_to_row(key, first_bit, sums, maxima)
  local arguments, n = {'BITFIELD', key, 'OVERFLOW', 'FAIL'}, 4
  for _, field in ipairs(sums) do
    arguments[n + 1], arguments[n + 2] = 'INCRBY', field[1]
    arguments[n + 3], arguments[n + 4] = first_bit + field[2], field[3]
    n = n + 4
  end
  for _, field in ipairs(maxima) do
    arguments[n + 1], arguments[n + 2], arguments[n + 3] = 'GET', field[1], first_bit + field[2]
    n = n + 3
  end
  local results = redis.call(unpack(arguments))
  n = 2
  for i, field in ipairs(maxima) do
    if tonumber(field[3]) > results[#sums + i] then
      arguments[n + 1], arguments[n + 2] = 'SET', field[1]
      arguments[n + 3], arguments[n + 4] = first_bit + field[2], field[3]
      n = n + 4
    end
  end
  if n > 2 then redis.call(unpack(arguments, 1, n)) end
  return results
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
  local steps = math.floor(row.at / tier.step)
  local number, step = math.floor(steps / STEPS_PER_BLOCK), steps % STEPS_PER_BLOCK
  if (steps + 1) * tier.step + tier.retention <= now then return end

  local format, rows, spills, directory = read_header(key, group.row_bytes)
  if format and format > FORMAT then return report('newer') end
  rows, spills, directory = rows or 0, spills or 0, directory or ''
  local last_step = math.max(step, directory:byte(-1) or 0)
  local expires_at = (number * STEPS_PER_BLOCK + last_step + 1) * tier.step + tier.retention

  local position = directory:find(string.char(step), 1, true)
  if not position then
    local block = format and redis.call('GET', key) or new_block(tier, row.last_at, number)
    position, rows = insert_row(key, block, step, group.row_bytes, expires_at), rows + 1
    if not format then redis.call('DEL', spill_key) end
    if spills > 0 then redis.call('EXPIREAT', spill_key, expires_at) end
  end
  local first_bit = (HEADER_BYTES + rows + (position - 1) * group.row_bytes) * 8
  local results = add_to_row(key, first_bit, row.sums, row.maxima)
  spill(key, spill_key, spills, step, row.sums, results, expires_at)
end

local function add_to_totals(group, row, key)
  local length = call('STRLEN', key)
  if length ~= group.totals_bytes then
    if length > 0 or (row.last_at and row.last_at + group.totals_seconds > now + 3600) then
      report('totals')
    end
    redis.call('SET', key, string.rep('\0', group.totals_bytes))
  end
  local arguments, n = {'BITFIELD', key, 'OVERFLOW', 'SAT'}, 4
  for _, field in ipairs(row.sums) do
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

-- Keep the value that begins with the greater number.
local function keep_greatest(key, field, hex, expires_at)
  if expires_at <= now then return end
  local held = call('HGET', key, field)
  local rank = tonumber(hex:sub(1, 6), 16) * 2 ^ 24 + tonumber(hex:sub(7, 12), 16)
  if held and #held >= 6 and struct.unpack('>I6', held) >= rank then return end
  local value = hex:gsub('..', function(pair) return string.char(tonumber(pair, 16)) end)
  redis.call('HSET', key, field, value)
  redis.call('EXPIREAT', key, expires_at)
end

local function keep_latest(key, entry, at, limit)
  local held = tonumber(call('ZSCORE', key, entry))
  if held and held >= at then return end
  redis.call('ZADD', key, at, entry)
  if held and math.floor(held / 86400) == math.floor(at / 86400) then return end
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now - batch.last_run_seconds)
  redis.call('ZREMRANGEBYRANK', key, 0, -4 * limit - 1)
  redis.call('EXPIRE', key, batch.last_run_seconds + 86400)
end

-- Whether a sorted set can take one more series. Those with no row left make room.
local function has_room(key, limit)
  local function is_full() return #call('ZRANGEBYSCORE', key, '-inf', '+inf', 'LIMIT', limit - 1, 1) > 0 end
  if not is_full() then return true end
  return redis.call('ZREMRANGEBYSCORE', key, '-inf', now - batch.trend_seconds - 600) > 0
    and not is_full()
end

local function look_up(group, row)
  row.last_at = tonumber(call('ZSCORE', group.index_key, row.entry))
  return row.last_at
end

-- Count a row under the nth of its `others`, each an id and an index entry.
local function divert(group, row, n)
  row.other_id, row.entry = row.others[n]:sub(1, ID_LENGTH), row.others[n]:sub(ID_LENGTH + 1)
  return look_up(group, row)
end

local diverted = {}
local function admit(group, row, kinds_key)
  if group.has_parent and diverted[row.owner] then return divert(group, row, diverted[row.owner]) end
  local fits = look_up(group, row) or not group.limit or has_room(group.index_key, group.limit)
  if kinds_key then
    if row.id == row.others[1]:sub(1, ID_LENGTH) then return end -- The writer has diverted it.
    if fits and (call('ZSCORE', kinds_key, row.id) or has_room(kinds_key, batch.max_error_kinds)) then
      call('ZADD', kinds_key, math.max(row.at, row.last_at or 0), row.id)
      return redis.call('EXPIRE', kinds_key, batch.trend_seconds + 600)
    end
    return divert(group, row, 1)
  elseif not fits then
    if not next(diverted) then found[#found + 1] = 'full ' .. group.table .. ' ' end
    diverted[row.owner] = 2
    if not divert(group, row, 2) and not has_room(group.index_key, group.limit + SPARE_SERIES) then
      diverted[row.owner] = 3
      divert(group, row, 3)
    end
  end
end

local function add_to_index(group, row)
  if not row.last_at or row.last_at < row.at then call('ZADD', group.index_key, row.at, row.entry) end
end

-- From here on a fault costs only its own step.
local is_refused, rows_added = false, 0
local function attempt(step, ...)
  local is_done, reason = pcall(step, ...)
  if not is_done then
    report('refused')
    is_refused = type(reason) == 'table' and reason.err or tostring(reason)
  end
  return is_done
end

-- A diverted row's keys differ from the declared ones by their id alone, so they share their slot.
local taken = 3
local function next_key(row)
  taken = taken + 1
  local key = KEYS[taken]
  local first = row and row.other_id and key:find(row.id, 1, true)
  return first and key:sub(1, first - 1) .. row.other_id .. key:sub(first + ID_LENGTH) or key
end

local function add_row(group, row)
  subject = group.table .. ' ' .. row.entry
  attempt(admit, group, row, row.has_kinds and next_key())
  for _, tier in ipairs(group.tiers) do
    if attempt(add_to_tier, group, tier, row, next_key(row), next_key(row)) then
      rows_added = rows_added + 1
    end
  end
  if group.totals_bytes > 0 and attempt(add_to_totals, group, row, next_key(row)) then
    rows_added = rows_added + 1
  end
  attempt(add_to_index, group, row)
  for _, value in ipairs(row.greatest) do attempt(keep_greatest, next_key(row), unpack(value)) end
  for _, at in ipairs(row.latest) do attempt(keep_latest, next_key(), row.entry, at, group.limit) end
end

-- The state outlives every other key, so without it the batches confirmed before are gone too.
subject = 'state '
attempt(function()
  if call('HSETNX', state, 'format', FORMAT) == 1 and applied > 0 then report('lost') end
  redis.call('HSET', state, batch.settings, now)
  redis.call('EXPIRE', state, batch.state_seconds)
end)
if ARGV[4] and math.abs(ARGV[4] - now) > MAX_SKEW_SECONDS then
  subject = 'state ' .. ARGV[5]
  report(ARGV[4] - now > 0 and 'ahead' or 'behind')
end

for _, group in ipairs(batch.groups) do
  group.index_key, subject = next_key(), group.table .. ' '
  attempt(open_index, group)
  for _, row in ipairs(group.rows) do add_row(group, row) end
  attempt(redis.call, 'EXPIRE', group.index_key, group.index_seconds)
end

subject = 'notes '
for _, event in ipairs(batch.events) do attempt(add_event, event, next_key()) end

if is_refused then
  -- With nothing added, the batch can be sent again. Otherwise that would count some runs twice.
  set_guard(rows_added == 0 and applied or sequence, '\1')
  if rows_added == 0 then return redis.error_reply(is_refused) end
end
if #found > 0 then
  pcall(function()
    for i = 1, #found do call('ZADD', damage, now, found[i]) end
    redis.call('ZREMRANGEBYRANK', damage, 0, -DAMAGE_ENTRIES - 1)
    redis.call('EXPIRE', damage, batch.state_seconds)
  end)
end
return found
