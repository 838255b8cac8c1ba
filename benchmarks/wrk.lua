-- Replays a file of HTTP requests, each after a line that gives its length, and prints a summary as JSON.
local requests, position = {}, 0

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = file:read(tonumber(length))
  end
  -- wrk asks for one request that it never sends, and a sequence must begin with its first.
  position = #requests - 1
end

function request()
  position = position % #requests + 1
  return requests[position]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"rate": %f, "p50_ms": %f, "p99_ms": %f, "failed": %d}',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
