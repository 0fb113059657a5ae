-- A line as each connection starts, while the partner list is on trial. HAProxy's own comes only when it ends.

core.register_action("log_trial", {"tcp-req"}, function(txn)
  local function var(name) return txn:get_var("sess." .. name) or "-" end
  core.Info(("trial=%s listener=%s from=%s entry=%s host=%s"):format(
    txn:get_var("sess.listed") and "listed" or "not_partner", var("listener"), var("pod"), var("entry"), var("host")))
end)
