-- Record that a worker runs a release, and say whether the fleet's release has changed.
--
-- KEYS: the fleet's state; the workers of its current release, scored by when each lapses; the
--       key that exists while this release has been reported lately.
-- ARGV: the release, the worker, its phase (start, beat or exit), seconds between its reports,
--       seconds of grace, how long a release stays known, how long the state is kept.
-- Returns nothing, 'start' to mark the worker's start, or the instant to mark.

local state_key, workers_key, known_key = KEYS[1], KEYS[2], KEYS[3]
local release, worker, phase = ARGV[1], ARGV[2], ARGV[3]
local interval, grace = tonumber(ARGV[4]), tonumber(ARGV[5])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local lapses_at = phase == 'exit' and 0 or now + interval + grace

local readable, state = pcall(function() return cjson.decode(redis.call('GET', state_key)) end)
if not readable or type(state) ~= 'table' then state = {} end
local known = redis.call('EXISTS', known_key) == 1
redis.call('SET', known_key, '1', 'EX', ARGV[6])
if type(redis.pcall('ZREMRANGEBYSCORE', workers_key, '-inf', now)) == 'table' then
  redis.call('DEL', workers_key)
end

local change = false
if state.release ~= release then
  local current_is_gone = state.release and redis.call('EXISTS', workers_key) == 0
  local others_are_gone = (state.others_lapse_at or 0) < now
  if phase == 'start' and (not known or current_is_gone and others_are_gone) then
    change = 'start'
  elseif current_is_gone and phase ~= 'exit' then
    -- Wait, since its workers may be restarting, or may not have reconnected after an outage.
    state.missed_at = state.missed_at or now
    if now - state.missed_at >= grace then change = state.seen_at end
  end
  state.others_lapse_at = lapses_at
end

if change or not state.release or state.release == release then
  if change then redis.call('DEL', workers_key) end
  -- Marks are kept to the millisecond, and one dated by this must follow the release's own.
  local seen_at = string.format('%.3f', now + 0.005)
  state = {release = release, seen_at = seen_at, others_lapse_at = state.others_lapse_at}
  if change then state.others_lapse_at = nil end
  redis.call('ZADD', workers_key, lapses_at, worker)
  redis.call('EXPIRE', workers_key, ARGV[7])
end
redis.call('SET', state_key, cjson.encode(state), 'EX', ARGV[7])
return change
