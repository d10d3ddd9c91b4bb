-- For wrk: it posts the lines of a file in turn, and ends with requests a second, the mean and p99 in ms, and failures.
local requests, sent = {}, 0

function init(arguments)
  for line in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, line)
  end
end

function request()
  sent = sent % #requests + 1
  return requests[sent]
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  local rate = summary.requests / summary.duration * 1e6
  print(string.format("[%f, %f, %f, %d]", rate, latency.mean / 1000, latency:percentile(99) / 1000, failed))
end
