-- The gateway's metrics, in Prometheus' text format. No label holds a pod's address or a destination.

local per_pod, reasons = os.getenv("CONNECTIONS_PER_POD"), os.getenv("REASONS")

local function counted(event)
  return (core.backends.events.stktable:lookup(event) or {conn_cnt = 0}).conn_cnt
end

local function busiest_pod()
  local most = 0
  for _, pod in pairs(core.backends.pods.stktable:dump({{"conn_cur", "gt", 0}})) do
    most = math.max(most, pod.conn_cur)
  end
  return most
end

core.register_service("metrics", "http", function(applet)
  local lines, traffic = {}, core.frontends.traffic:get_stats()

  local function metric(name, kind, help, value)
    name = "netpolicy_gateway_" .. name
    table.insert(lines, ("# HELP %s %s\n# TYPE %s %s\n"):format(name, help, name, kind))
    for labels, each in pairs(type(value) == "table" and value or {[""] = value}) do
      table.insert(lines, ("%s%s %s\n"):format(name, labels, each))
    end
  end

  local denials = {}
  for reason in reasons:gmatch("[^,]+") do denials[('{reason="%s"}'):format(reason)] = counted(reason) end

  metric("denials_total", "counter", "Connections that were denied.", denials)
  metric("trial_denials_total", "counter", "Connections that the list on trial would have denied.", counted("trial"))
  metric("connections_total", "counter", "Connections that pods opened.", traffic.stot)
  metric("connections", "gauge", "Open connections.", traffic.scur)
  metric("connections_limit", "gauge", "The most connections that this replica takes.", traffic.slim)
  metric("busiest_pod_connections", "gauge", "Open connections of the address that has the most.", busiest_pod())
  metric("pod_connections_limit", "gauge", "The most connections that one address may have.", per_pod)
  metric("unreachable_names_total", "counter", "Connections to a name with no address that answers.", counted("no_address"))
  metric("fallback_lookups_total", "counter", "Lookups of one address, as the chooser was down.", counted("no_chooser"))
  metric("dial_failures_total", "counter", "Allowed connections that the destination did not accept.",
    core.backends.judge.servers.dial:get_stats().econ)

  applet:set_status(200)
  applet:add_header("content-type", "text/plain; version=0.0.4")
  applet:start_response()
  applet:send(table.concat(lines))
end)
