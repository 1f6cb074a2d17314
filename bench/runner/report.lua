-- Ends wrk's output with one line of JSON. With no hook for each request, wrk keeps its fast path.
function done(summary, latency)
  local e = summary.errors
  print(string.format(
    '{"requests":%d,"duration_us":%d,"median_us":%d,' ..
      '"errors":{"connect":%d,"read":%d,"write":%d,"status":%d,"timeout":%d}}',
    summary.requests, summary.duration, latency:percentile(50), e.connect, e.read, e.write, e.status, e.timeout))
end
