-- Add one part of a fold to one shard, exactly once. docs/storage.rst describes the bytes.
--
-- KEYS: the shard's state, its damage list, a key for trials, then the batch's own keys in the
--       order in which this script takes them.
-- ARGV: the field of the cursor, the one that the shard must have, its next one, when the batch
--       was sent, other fields of the state as JSON, the batch as JSON, then its attachments in order.
-- Returns the damage met, as a list; or nothing, if the shard has another cursor.

local FORMAT, HEADER_BYTES, STEPS_PER_BLOCK, DAMAGE_ENTRIES = 1, 5, 120, 100
local ID_LENGTH, SPARE_SERIES, HOUR, ARGUMENTS = 12, 8, 3600, 6
-- A row is one flat list, which decodes fastest. Its counts say how many entries follow: sums of
-- {type, bit offset, amount, #position}, maxima of {type, bit offset, value, value in an hour}, and
-- places of {field, expiry, attachment}. Its latest runs come last. Amounts and values stay text.
local ENTRY, ID, OWNER, OTHERS, AT, SUMS, MAXIMA, PLACES = 1, 2, 3, 4, 5, 6, 7, 8
local KEYS, ARGV, redis_call, redis_pcall = KEYS, ARGV, redis.call, redis.pcall
local type, unpack, pcall, tonumber, char, floor = type, unpack, pcall, tonumber, string.char, math.floor
local state, damage, trial = KEYS[1], KEYS[2], KEYS[3]

-- The row at hand, and what has been found out about it.
local table_code, row, entry, other_id, last_at = 'state', nil, '', nil, nil
local found = {}
local function report(reason)
  found[#found + 1] = reason .. ' ' .. table_code .. ' ' .. entry
end

-- Run a command, replacing a key that holds something of another type.
local function call(command, key, ...)
  local reply = redis_pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not reply.err:find('WRONGTYPE', 1, true) then error(reply) end
  report('type')
  redis_call('DEL', key)
  return redis_call(command, key, ...)
end

local cursor_field, cursor, next_cursor, sent_at = unpack(ARGV, 1, 4)
if call('HGET', state, cursor_field) ~= cursor then return false end
local now = tonumber(redis_call('TIME')[1])
local groups, events, others, limit, trend_seconds, history_seconds, index_seconds, totals_seconds,
  last_run_seconds = unpack(cjson.decode(ARGV[6]))

-- No expiry is ever shortened. Seconds go as text, since some servers get 3e+8 for a number.
local function life(key, seconds)
  return string.format('%d', math.max(seconds, redis_call('TTL', key)))
end

local function keep(key, seconds)
  if redis_call('TTL', key) < seconds then redis_call('EXPIRE', key, string.format('%d', seconds)) end
end

-- Lua cannot roll back, so a server must show that it runs every command before it gets a shard's
-- first batch, and again after it has refused one, which a "!" after the cursor says.
if cursor:sub(-1) == '!' then
  for _, command in ipairs({
    {'DEL'}, {'EXPIRE', 60}, {'TTL'}, {'SET', 'x', 'EX', 60}, {'STRLEN'}, {'GET'},
    {'GETRANGE', 0, 0}, {'EXISTS'}, {'BITFIELD', 'GET', 'u8', 0}, {'DEL'}, {'HGET', 0}, {'HLEN'},
    {'HSET', 0, 0}, {'DEL'}, {'HSETNX', 0, 0}, {'DEL'}, {'HINCRBY', 0, 1}, {'DEL'}, {'ZSCORE', 0},
    {'ZRANGEBYSCORE', 0, 0}, {'ZREMRANGEBYRANK', 1, 1}, {'ZREMRANGEBYSCORE', 0, 0}, {'ZADD', 0, 0},
    {'DEL'},
  }) do
    local reply = redis_pcall(command[1], trial, unpack(command, 2))
    if type(reply) == 'table' and reply.err then
      redis_pcall('DEL', trial)
      return redis.error_reply(reply.err .. ' (' .. command[1] .. ')')
    end
  end
  redis_call('HSETNX', state, 'format', FORMAT)
end

-- A server that is full or read-only refuses this first write, with nothing changed.
redis_call('HSET', state, cursor_field, next_cursor, unpack(cjson.decode(ARGV[5])))

-- Return a block's format, row count, spill count and steps; nothing if it must start afresh.
local function read_header(key, row_bytes)
  local length = call('STRLEN', key)
  if length == 0 then return end
  local head = redis_call('GETRANGE', key, 0, HEADER_BYTES + STEPS_PER_BLOCK - 1)
  local format, rows, spills_high, spills_low = head:byte(1, 4)
  if format > FORMAT then return format end
  if format == FORMAT and rows and length == HEADER_BYTES + rows * (1 + row_bytes) then
    return format, rows, spills_high * 256 + spills_low,
      head:sub(HEADER_BYTES + 1, HEADER_BYTES + rows)
  end
  report('size')
end

-- An empty block. It says how far back the series' last block is, so that readers miss it.
local function new_block(tier, number, is_explained)
  local blocks_back, step_seconds, retention, complete_since = 0, unpack(tier)
  if last_at and last_at >= complete_since then
    blocks_back = number - floor(last_at / (step_seconds * STEPS_PER_BLOCK))
    if blocks_back == 0 and last_at + retention > now and not is_explained then report('gone') end
    if blocks_back < 0 or blocks_back > 255 then blocks_back = 0 end
  end
  return char(FORMAT, 0, 0, 0, blocks_back)
end

-- SET allocates exactly. BITFIELD, growing a string, would double it.
local function insert_row(key, block, step, row_bytes, expires_at)
  local rows = block:byte(2)
  local before = rows
  while before > 0 and block:byte(HEADER_BYTES + before) > step do before = before - 1 end
  local split = HEADER_BYTES + rows + before * row_bytes
  redis_call('SET', key, char(FORMAT, rows + 1) .. block:sub(3, HEADER_BYTES + before)
    .. char(step) .. block:sub(HEADER_BYTES + before + 1, split)
    .. string.rep('\0', row_bytes) .. block:sub(split + 1), 'EX', life(key, expires_at - now))
  return before + 1
end

local fields = {}
local function add_to_row(key, first_bit, value_place)
  local row, fields, n, sums = row, fields, 0, row[SUMS]
  local first_maximum = PLACES + 4 * sums + 1
  local last_maximum = first_maximum + 4 * row[MAXIMA] - 1
  for i = PLACES + 1, first_maximum - 1, 4 do
    fields[n + 1], fields[n + 2] = 'INCRBY', row[i]
    fields[n + 3], fields[n + 4] = first_bit + row[i + 1], row[i + 2]
    n = n + 4
  end
  for i = first_maximum, last_maximum, 4 do
    fields[n + 1], fields[n + 2], fields[n + 3] = 'GET', row[i], first_bit + row[i + 1]
    n = n + 3
  end
  local results = redis_call('BITFIELD', key, 'OVERFLOW', 'FAIL', unpack(fields, 1, n))
  n = 0
  for i = first_maximum, last_maximum, 4 do
    sums = sums + 1
    if tonumber(row[i + value_place]) > results[sums] then
      fields[n + 1], fields[n + 2] = 'SET', row[i]
      fields[n + 3], fields[n + 4] = first_bit + row[i + 1], row[i + value_place]
      n = n + 4
    end
  end
  if n > 0 then redis_call('BITFIELD', key, unpack(fields, 1, n)) end
  return results
end

local function spill(key, spill_key, spills, step, results, expires_at)
  local spilled = false
  for i = 1, row[SUMS] do
    if not results[i] then
      if not spilled and call('HLEN', spill_key) < spills then report('gone') end
      local last = PLACES + 4 * i
      redis_call('HINCRBY', spill_key, step .. ':' .. row[last]:sub(2), row[last - 1])
      spilled = true
    end
  end
  if spilled then
    redis_call('BITFIELD', key, 'SET', 'u16', 16, redis_call('HLEN', spill_key))
    keep(spill_key, expires_at - now)
  end
end

local rows_added, refusal = 0, nil
local function add_to_tier(tier, row_bytes, key, spill_key)
  local step_seconds, retention = tier[1], tier[2]
  local steps = floor(row[AT] / step_seconds)
  if (steps + 1) * step_seconds + retention <= now then return end
  local step = steps % STEPS_PER_BLOCK

  local reported = #found
  local format, rows, spills, directory = read_header(key, row_bytes)
  if format and format > FORMAT then return report('newer') end
  rows, spills, directory = rows or 0, spills or 0, directory or ''
  local last_step = directory:byte(-1) or 0
  local expires_at = (steps + 1 + (last_step > step and last_step - step or 0)) * step_seconds + retention

  local position = last_step == step and rows > 0 and rows or directory:find(char(step), 1, true)
  if not position then
    local block = format and redis_call('GET', key)
      or new_block(tier, floor(steps / STEPS_PER_BLOCK), #found > reported)
    position, rows = insert_row(key, block, step, row_bytes, expires_at), rows + 1
    if not format then redis_call('DEL', spill_key) end
    if spills > 0 then keep(spill_key, expires_at - now) end
  end
  local first_bit = (HEADER_BYTES + rows + (position - 1) * row_bytes) * 8
  local results = add_to_row(key, first_bit, step_seconds == HOUR and 3 or 2)
  rows_added = rows_added + 1
  spill(key, spill_key, spills, step, results, expires_at)
end

-- Totals that are gone start again from what a scrape saved of them, or else from zero.
local function add_to_totals(totals_bytes, key, saved_key)
  local length = call('STRLEN', key)
  if length ~= totals_bytes then
    local start = call('HGET', saved_key, entry)
    if not start or #start ~= totals_bytes then
      -- Released workers keep no totals of the slow buckets.
      local is_expected = last_at and last_at + totals_seconds > now + HOUR and table_code ~= 'js'
      if length > 0 or is_expected then report('totals') end
      start = string.rep('\0', totals_bytes)
    end
    redis_call('SET', key, start, 'EX', totals_seconds)
  elseif last_at ~= row[AT] then
    redis_call('EXPIRE', key, totals_seconds)
  end
  local row, fields, n = row, fields, 4 * row[SUMS]
  for i = 1, n, 4 do
    fields[i], fields[i + 1] = 'INCRBY', 'i64'
    fields[i + 2], fields[i + 3] = row[PLACES + i + 3], row[PLACES + i + 2]
  end
  redis_call('BITFIELD', key, 'OVERFLOW', 'SAT', unpack(fields, 1, n))
  rows_added = rows_added + 1
end

-- Keep the value that begins with the greater number. Return true if the one held is as great.
local function keep_greatest(key, field, expires_at, value)
  -- A call that will be made again must leave no tally behind, which would then count twice.
  if expires_at <= now or (refusal and rows_added == 0) then return end
  local held = call('HGET', key, field)
  if held and #held >= 6 and struct.unpack('>I6', held) >= struct.unpack('>I6', value) then return true end
  redis_call('HSET', key, field, value)
  keep(key, expires_at - now)
end

local function keep_latest(key, scored)
  if call('ZADD', key, 'GT', unpack(scored)) > 0 then
    redis_call('ZREMRANGEBYSCORE', key, '-inf', now - last_run_seconds)
    redis_call('ZREMRANGEBYRANK', key, 0, -4 * limit - 1)
  end
  redis_call('EXPIRE', key, last_run_seconds + 86400)
end

-- Whether a sorted set can take one more series. Those that have been idle this long make room.
local function has_room(key, size, idle_seconds)
  local function is_full() return #call('ZRANGEBYSCORE', key, '-inf', '+inf', 'LIMIT', size - 1, 1) > 0 end
  if not is_full() then return true end
  return redis_call('ZREMRANGEBYSCORE', key, '-inf', now - idle_seconds - HOUR) > 0 and not is_full()
end

local function add_event(event, key, names_key)
  local at, text, cap, expires_at, name, life_seconds = unpack(event)
  if expires_at <= now then return end
  if names_key then
    if not (call('ZSCORE', names_key, name) or has_room(names_key, limit, life_seconds)) then
      return report('names')
    end
    redis_call('ZADD', names_key, 'GT', at, name)
    keep(names_key, expires_at - now)
  end
  call('ZADD', key, at, text)
  redis_call('ZREMRANGEBYRANK', key, 0, -cap - 1)
  keep(key, expires_at - now)
end

local index_key, is_index_open
local function look_up()
  last_at = tonumber(call('ZSCORE', index_key, entry))
  return last_at
end

-- Count a row under the nth of its others, which are lines of an id and an index entry.
local function divert(n)
  local other = select(n, others[row[OTHERS]]:match('(.*)\n(.*)\n(.*)'))
  other_id, entry = other:sub(1, ID_LENGTH), other:sub(ID_LENGTH + 1)
  return look_up()
end

local diverted = {}
local function admit(has_parent, most_kinds, kinds_key)
  local id, owner = row[ID], row[OWNER]
  if has_parent and diverted[owner] then return divert(diverted[owner]) end
  local fits = look_up() or has_room(index_key, limit, history_seconds)
  if kinds_key then
    if id == others[row[OTHERS]]:sub(1, ID_LENGTH) then return end -- The writer has diverted it.
    if fits and (call('ZSCORE', kinds_key, id) or has_room(kinds_key, most_kinds, trend_seconds)) then
      call('ZADD', kinds_key, math.max(row[AT], last_at or 0), id)
      return keep(kinds_key, trend_seconds + HOUR)
    end
    return divert(1)
  elseif not fits then
    if not next(diverted) then found[#found + 1] = 'full ' .. table_code .. ' ' end
    diverted[owner] = 2
    if not divert(2) and not has_room(index_key, limit + SPARE_SERIES, history_seconds) then
      diverted[owner] = 3
      divert(3)
    end
  end
end

local function add_to_index()
  if not is_index_open then
    local folded_at = tonumber(redis_call('HGET', state, 'folded_at:' .. table_code))
    if folded_at and folded_at + totals_seconds > now + HOUR and redis_call('EXISTS', index_key) == 0 then
      found[#found + 1] = 'index ' .. table_code .. ' '
    end
    call('ZREMRANGEBYSCORE', index_key, '-inf', now - index_seconds)
    is_index_open = true
  end
  call('ZADD', index_key, row[AT], entry)
end

-- From here on a fault costs only its own step.
local function attempt(step, ...)
  local is_done, result = pcall(step, ...)
  if is_done then return result end
  report('refused')
  refusal = type(result) == 'table' and result.err or tostring(result)
end

-- A diverted row's keys differ from the declared ones by their id alone, so they share their slot.
local keys_taken = 3
local function next_key()
  keys_taken = keys_taken + 1
  local key = KEYS[keys_taken]
  local first = other_id and key:find(row[ID], 1, true)
  return first and key:sub(1, first - 1) .. other_id .. key:sub(first + ID_LENGTH) or key
end

local function add_group(code, row_bytes, tiers, totals_bytes, has_parent, most_kinds, latest_count, rows)
  table_code, index_key, is_index_open = code, next_key(), false
  local saved_key, latest = next_key(), {}
  for i = 1, latest_count do latest[i] = {key = next_key()} end
  for number = 1, #rows do
    row = rows[number]
    entry, last_at = row[ENTRY], nil
    attempt(admit, has_parent, most_kinds, most_kinds > 0 and next_key())
    for i = 1, #tiers do attempt(add_to_tier, tiers[i], row_bytes, next_key(), next_key()) end
    if totals_bytes > 0 then attempt(add_to_totals, totals_bytes, next_key(), saved_key) end
    if not last_at or last_at < row[AT] then attempt(add_to_index) end

    local n, beaten = PLACES + 4 * row[SUMS] + 4 * row[MAXIMA], nil
    for _ = 1, row[PLACES] do
      -- Each place covers the one before, so what is beaten in its minute is beaten in its hour.
      local key, attachment = next_key(), row[n + 3]
      if beaten ~= attachment
        and attempt(keep_greatest, key, row[n + 1], row[n + 2], ARGV[ARGUMENTS + attachment]) then
        beaten = attachment
      end
      n = n + 3
    end
    for i = 1, latest_count do
      -- A run that is dated ahead would hide that its class has stopped.
      local scored, at = latest[i], row[n + i]
      if at then scored[#scored + 1], scored[#scored + 2] = math.min(at, now), entry end
    end
    other_id = nil
  end
  entry = ''
  for _, scored in ipairs(latest) do
    if #scored > 0 then attempt(keep_latest, scored.key, scored) end
  end
  if is_index_open then attempt(keep, index_key, index_seconds) end
  redis_call('HSET', state, 'folded_at:' .. code, sent_at)
end

attempt(keep, state, index_seconds)
for _, group in ipairs(groups) do add_group(unpack(group)) end
table_code, entry = 'notes', ''
for _, event in ipairs(events) do attempt(add_event, event, next_key(), event[5] and next_key()) end

if refusal then
  -- With nothing added, the batch can be applied again. Otherwise that would count some runs twice.
  redis_call('HSET', state, cursor_field, (rows_added == 0 and cursor:gsub('!', '') or next_cursor) .. '!')
  if rows_added == 0 then return redis.error_reply(refusal) end
end
if #found > 0 then
  pcall(function()
    for i = 1, #found do call('ZADD', damage, now, found[i]) end
    redis_call('ZREMRANGEBYRANK', damage, 0, -DAMAGE_ENTRIES - 1)
    redis_call('EXPIRE', damage, index_seconds)
  end)
end
return found
