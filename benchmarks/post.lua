-- A wrk script. Arguments: the body file, a pattern, its expected first capture in a response,
-- and then each header's name and value.
local ffi = require("ffi")
ffi.cdef [[
  typedef struct { long seconds; long nanoseconds; } timespec;
  int clock_gettime(int clock, timespec *time);
]]
local CLOCK_MONOTONIC = 1
local now = ffi.new("timespec")
local threads = {}
-- Global, so that `done` can read each thread's values.
completion_times = {}
failure_count = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  wrk.method = "POST"
  wrk.body = assert(io.open(arguments[1], "rb")):read("*a")
  pattern = arguments[2]
  expected = arguments[3]
  for index = 4, #arguments, 2 do
    wrk.headers[arguments[index]] = arguments[index + 1]
  end
end

function response(status, _, body)
  if status == 200 and body:match(pattern) == expected then
    ffi.C.clock_gettime(CLOCK_MONOTONIC, now)
    local time = tonumber(now.seconds) + tonumber(now.nanoseconds) / 1e9
    completion_times[#completion_times + 1] = time
  else
    failure_count = failure_count + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local times = {}
  local total_failures = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    total_failures = total_failures + thread:get("failure_count")
    for _, time in ipairs(thread:get("completion_times")) do
      times[#times + 1] = string.format("%.5f", time)
    end
  end
  print(string.format('{"p50": %f, "p99": %f, "failed": %d, "completion_times": [%s]}',
    latency:percentile(50) / 1000, latency:percentile(99) / 1000, total_failures,
    table.concat(times, ",")))
end
