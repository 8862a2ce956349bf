-- `Ledger` and `Quota` for Redis, function for function; the reasons are given there.
-- KEYS[1] holds the state as JSON, ARGV[1] is a Report, and the result is an Answer.

local min, max, floor, INFINITY = math.min, math.max, math.floor, math.huge
-- JSON has no infinity.
local LONG_AGO, LAST = -1e9, 1e13
local NOTHING = {0, 0, 0}
-- What was learned from headers outlives the last worker by this long.
local KEPT_SECONDS = 600

local report = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local stored = redis.call('GET', KEYS[1])
local state = stored and cjson.decode(stored) or {
  epoch = tonumber(clock[1]), workers = {}, places = 0, given = {}, learned = {}, cooling = {},
  totals = NOTHING, window = 1, paused_at = LONG_AGO, paused_until = LONG_AGO,
  paced_until = LONG_AGO,
}
-- Counted from the epoch, since cjson keeps only 14 digits.
local now = clock[1] - state.epoch + clock[2] / 1e6
local concurrency, adaptive, in_flight, needed_in_flight = INFINITY, false, 0, 0

local function on(load, meter)
  if meter == 'tokens' then return load[2] + load[3] end
  if meter == 'requests' then return load[1] end
  return meter == 'input-tokens' and load[2] or load[3]
end

local function plus(a, b, times)
  return {a[1] + b[1] * times, a[2] + b[2] * times, a[3] + b[3] * times}
end

local function each_bucket(visit)
  for meter, bucket in pairs(state.given) do visit(meter, bucket) end
  for meter, bucket in pairs(state.learned) do visit(meter, bucket) end
end

-- Quota

local function refill(_, bucket)
  if now > bucket.updated then
    bucket.level = min(bucket.capacity, bucket.level + (now - bucket.updated) * bucket.rate)
    bucket.updated = now
  end
end

local function set_limits(per_minute)
  state.window = min(state.window, concurrency)
  local before = state.given
  state.given = {}
  for meter, limit in pairs(per_minute) do
    local burst = max(1, limit / 60 * BURST_SECONDS)
    local level = before[meter] and min(burst, before[meter].level) or burst
    state.given[meter] = {rate = limit / 60, capacity = burst, level = level, updated = now}
  end
end

local function recover()
  if now - state.paused_at > RECOVERY_SECONDS then state.window = concurrency end
  while state.cooling[1] and state.cooling[1] <= now + 1e-6 do table.remove(state.cooling, 1) end
end

local function delay(load, needed, slots_ahead, ahead)
  local free = floor(state.window + 1e-6) - in_flight - slots_ahead
  local wait, times = max(0, state.paused_until - now), 1
  if not needed then
    local others = max(0, needed_in_flight - 1)
    free, times = free - floor(math.sqrt(others)), 1 + others
    if free > 0 and free <= #state.cooling then wait = max(wait, state.cooling[1] - now) end
  end
  if free <= 0 then return INFINITY end
  each_bucket(function(meter, bucket)
    local short = on(ahead, meter) + min(on(load, meter) * times, bucket.capacity) - bucket.level
    if short > 1e-6 then wait = max(wait, short / bucket.rate) end
  end)
  return wait
end

local function charge(load)
  state.totals = plus(state.totals, load, 1)
  each_bucket(function(meter, bucket)
    bucket.level = min(bucket.capacity, bucket.level - on(load, meter))
  end)
end

local function take(load, needed)
  in_flight = in_flight + 1
  if needed then
    needed_in_flight = needed_in_flight + 1
    table.remove(state.cooling, 1)
  end
  charge(load)
end

local function learn(age, totals, readings)
  local since = plus(state.totals, totals, -1)
  for meter, reading in pairs(readings) do
    local limit, remaining, rate, is_per_minute = unpack(reading)
    local level = remaining + (age - TRANSIT_SECONDS) * rate - on(since, meter)
    local bucket = state.learned[meter] or {capacity = 1, level = level, updated = now}
    local seen = max(bucket.capacity, remaining, rate * BURST_SECONDS)
    local paced = now < state.paced_until and is_per_minute
    local capacity = max(1, paced and rate * BURST_SECONDS or min(seen, limit))
    bucket.level = min(bucket.level + max(0, capacity - bucket.capacity), level, capacity)
    bucket.rate, bucket.capacity, state.learned[meter] = rate, capacity, bucket
  end
end

local function refused(load, readings, wait)
  state.paused_until = max(state.paused_until, now + wait)
  if not adaptive then return end
  state.paused_at = now
  if not next(state.learned) then
    state.window = max(1, min(state.window, in_flight - 1))
    return
  end
  for meter, reading in pairs(readings) do
    if reading[2] < 2 * on(load, meter) then return end
  end
  state.paced_until = now + PACED_SECONDS
  for meter, bucket in pairs(state.learned) do
    if readings[meter] and readings[meter][4] then
      bucket.capacity, bucket.level = max(1, bucket.rate * BURST_SECONDS), min(bucket.level, 0)
    end
  end
end

-- Ledger

local function count()
  local rates, workers = {}, 0
  for _, worker in pairs(state.workers) do
    for meter, limit in pairs(worker.terms[2]) do rates[meter] = min(limit, rates[meter] or limit) end
    concurrency, adaptive = min(concurrency, worker.terms[1]), adaptive or worker.terms[3]
    in_flight = in_flight + worker.in_flight
    needed_in_flight = needed_in_flight + worker.needed_in_flight
    workers = workers + 1
  end
  each_bucket(refill)
  set_limits(rates)
  recover()
  return workers
end

local function hear()
  for _ = 1, report.accepted do
    state.window = min(concurrency, state.window + min(0.1, 1 / state.window))
  end
  charge(report.settled)
  for _, header_report in ipairs(report.header_reports) do
    local age, load, totals, readings, pause = unpack(header_report)
    if totals == cjson.null or totals[1] > state.totals[1] then totals = state.totals end
    if pause == cjson.null then learn(age, totals, readings) else refused(load, readings, pause) end
  end
  for _ = 1, report.answered do table.insert(state.cooling, now + COOLING_SECONDS) end
end

local function ahead(me, line)
  local slots, load = 0, NOTHING
  for _, other in ipairs(line) do
    local earlier = other.place < me.place and 1 or 0
    slots = slots + min(other.waiting, max(0, me.in_flight - other.in_flight + earlier))
    load = plus(load, other.claim, earlier)
  end
  return slots, load
end

local function grant(me, line)
  local grants = {}
  for i, want in ipairs(report.wants) do
    local load, needed = unpack(want)
    local wait = (line[1] and not needed) and INFINITY or delay(load, needed, ahead(me, line))
    if wait > (needed and BOOKING_SECONDS or 0) then
      if needed then
        if me.place == LAST then me.place, state.places = state.places + 1, state.places + 1 end
        for j = i, #report.wants do me.waiting = me.waiting + (report.wants[j][2] and 1 or 0) end
        me.claim = wait < INFINITY and load or NOTHING
      end
      return grants, wait
    end
    take(load, needed)
    grants[i] = {wait, state.totals}
    me.in_flight, me.needed_in_flight = me.in_flight + 1, me.needed_in_flight + (needed and 1 or 0)
    me.place = LAST
    if wait > 0 then break end
  end
  return grants, 0
end

local function same(a, b)
  return a[1] == b[1] and a[3] == b[3] and a[2].requests == b[2].requests
    and a[2].tokens == b[2].tokens
end

local before, line, agreed = state.workers[report.worker], {}, true
state.workers[report.worker] = nil
for name, other in pairs(state.workers) do
  if other.expires <= now then
    state.workers[name] = nil
  else
    agreed = agreed and same(other.terms, report.terms)
    if other.waiting > 0 and now - other.heard < PLACE_SECONDS then table.insert(line, other) end
  end
end
local me = {
  terms = report.terms, heard = now, expires = now + report.lease, in_flight = report.in_flight,
  needed_in_flight = report.needed_in_flight, waiting = 0, claim = NOTHING,
  place = before and before.waiting > 0 and before.place or LAST,
}
state.workers[report.worker] = me
local workers = count()
hear()
local grants, wait = grant(me, line)
local paused = max(0, state.paused_until - now)
redis.call('SET', KEYS[1], cjson.encode(state), 'EX', math.ceil(KEPT_SECONDS + paused))
return cjson.encode({
  grants = grants, wait = wait < INFINITY and wait or -1, paused = paused, workers = workers,
  agreed = agreed,
})
