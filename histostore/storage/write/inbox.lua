-- The inbox, where batches wait to be folded into rows. docs/storage.rst describes the protocol.
--
-- KEYS: the inbox's state, its batches, the writers' guards, the damage list, the entries set aside.
-- ARGV: the action, then what it needs. Times are microseconds by this server's clock.
-- Returns whether the turn to fold is free, whether more batches wait for a serial, the time, the
-- state, how far a fold has begun, and any damage met, as one string.

local STATE = '>i8i8i8i8i8i8'
local LEASE, MAX_SKEW, NEVER, HOUR = 1e6, 120e6, 1e15, 3600e6
local KEEP_SECONDS, GUARD_HOURS, NUMBERS, ARRIVALS, DAMAGE_ENTRIES = 2592000, 6, 2 ^ 32, 100, 100
-- The member `begun` is scored by this plus the last serial that a fold may have added to rows.
local BEGUN = 2 ^ 52
local ASIDE_ENTRIES, LONG_MEMBER = 10, string.rep('-', 65)
local action, state, batches, guards, damage, aside = ARGV[1], unpack(KEYS)

-- Run a command, replacing a key that holds something of another type.
local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not reply.err:find('WRONGTYPE', 1, true) then error(reply) end
  redis.call('DEL', key)
  return redis.call(command, key, ...)
end

local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]
-- `next_interval` is the shortest among the batches that came after the latest fold began.
local head, last, rows, interval, next_interval, leased_until = 0, 0, 0, NEVER, NEVER, 0
local stored = call('GET', state)
if stored and #stored == 48 then
  head, last, rows, interval, next_interval, leased_until = struct.unpack(STATE, stored)
end
local is_free = leased_until < now or leased_until > now + LEASE
local has_more, found, begun = false, nil, 0

local function save()
  call('EXPIRE', batches, KEEP_SECONDS)
  call('SET', state, struct.pack(STATE, head, last, rows, interval, next_interval, leased_until),
    'EX', KEEP_SECONDS)
end

-- Give each new batch a serial, and remove those that came before. They are in each writer's order.
local function admit()
  local is_new, hour = last == 0, math.floor(now / HOUR)
  local arrivals = call('ZRANGEBYSCORE', batches, 0, 0, 'LIMIT', 0, ARRIVALS)
  -- This member is never removed, so an inbox without it was evicted.
  local has_end = call('ZSCORE', batches, 'end')
  if #arrivals == 0 and (has_end or is_new and action ~= 'take') then return end
  if not (has_end or is_new) then found = 'gone state ' end

  local admitted, guarded, numbers = {}, {}, {}
  local function consider(entry, writer, number, size, its_interval)
    local before = numbers[writer] or (call('ZSCORE', guards, writer) or 0) % NUMBERS
    if number <= before then return end
    if number > before + 1 and (before > 0 or is_new) then found = 'lost state ' end
    numbers[writer] = number
    -- An entry with no rows is its writer's last, and frees the guard.
    guarded[#guarded + 1], guarded[#guarded + 2] = size > 0 and hour * NUMBERS + number or 0, writer
    if size == 0 then return end
    last, rows = math.max(now, last + 1), rows + size
    interval, next_interval = math.min(interval, its_interval), math.min(next_interval, its_interval)
    admitted[#admitted + 1], admitted[#admitted + 2] = last, entry
  end
  for _, entry in ipairs(arrivals) do
    local writer, number, size, its_interval = entry:match('^(%x+) (%d+) %d+ (%d+) (%d+) ')
    if writer and #number <= 10 and #size <= 9 and #its_interval <= 15 then
      consider(entry, writer, tonumber(number), tonumber(size), tonumber(its_interval))
    else
      found = 'gone state '
    end
  end

  -- Lua cannot roll back. A server that is full, read-only or denies a command refuses one of these
  -- two with nothing counted.
  call('ZADD', batches, '+inf', 'end')
  save()
  if #admitted > 0 then call('ZADD', batches, unpack(admitted)) end
  -- One long member, which goes with the old guards, makes Redis index the set and not scan it.
  if #guarded > 0 then call('ZADD', guards, 0, LONG_MEMBER, unpack(guarded)) end
  local left = #arrivals - #admitted / 2
  if left > 0 then call('ZREMRANGEBYRANK', batches, 0, left - 1) end
  -- Old guards go last, since a batch that waits may be the second copy of a very old one.
  local oldest = (hour - GUARD_HOURS) * NUMBERS
  if #arrivals < ARRIVALS then call('ZREMRANGEBYSCORE', guards, 0, oldest) end
  call('EXPIRE', guards, KEEP_SECONDS)
  has_more = #arrivals == ARRIVALS
end

local function act()
  if action == 'look' then
    pcall(admit)
  elseif action == 'admit' then
    admit()
    local writer_now, host = tonumber(ARGV[2]), ARGV[3]
    if math.abs(writer_now - now) > MAX_SKEW then
      found = (writer_now > now and 'ahead state ' or 'behind state ') .. host
    end
  elseif action == 'take' then
    -- The lease only spares work: two who fold at once still count nothing twice.
    is_free = is_free and head == tonumber(ARGV[2])
    admit()
    begun = (call('ZSCORE', batches, 'begun') or BEGUN) - BEGUN
    if is_free and not has_more then
      last, next_interval, leased_until = math.max(last, now), NEVER, now + LEASE
      save()
    end
  elseif action == 'begin' then
    -- Kept with the batches, so that it is not evicted without them.
    call('ZADD', batches, 'GT', BEGUN + ARGV[2], 'begun')
    call('EXPIRE', batches, KEEP_SECONDS)
  elseif action == 'report' then
    found = ARGV[2] .. ' state '
    if ARGV[3] then
      call('ZADD', aside, clock[1], ARGV[3])
      call('ZREMRANGEBYRANK', aside, 0, -ASIDE_ENTRIES - 1)
      call('EXPIRE', aside, KEEP_SECONDS)
    end
  elseif action == 'renew' and head == tonumber(ARGV[2]) then
    leased_until = now + LEASE
    save()
  elseif action == 'trim' and head == tonumber(ARGV[2]) then
    local folded_to, folded_rows, is_short, is_whole = unpack(ARGV, 3)
    call('ZREMRANGEBYSCORE', batches, 1, folded_to)
    call('ZREMRANGEBYSCORE', batches, BEGUN, BEGUN + folded_to)
    head, rows, leased_until = tonumber(folded_to), math.max(rows - folded_rows, 0), 0
    last, is_free = math.max(last, head), true
    if is_whole == '1' then interval = next_interval end
    if is_short == '1' then found = 'gone state ' end
    save()
  end
end

local is_done, refusal = pcall(act)
if not is_done then return redis.error_reply(refusal.err or refusal) end
if found then
  pcall(function()
    call('ZADD', damage, clock[1], found)
    call('ZREMRANGEBYRANK', damage, 0, -DAMAGE_ENTRIES - 1)
    call('EXPIRE', damage, KEEP_SECONDS)
  end)
end
local flags = string.char(is_free and 1 or 0, has_more and 1 or 0)
return flags .. struct.pack('>i8i8i8i8i8i8', now, head, last, rows, interval, begun) .. (found or '')
