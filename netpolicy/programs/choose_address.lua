-- Starts choose_address.py, and asks it for the address of sess.name. The rules judge the answer afterwards.

local socket_name, seconds = os.getenv("CHOOSER_SOCKET"), tonumber(os.getenv("CHOOSING_SECONDS"))

-- The chooser ends when its input is closed. Held in a local, that would be garbage once this function has run.
core.register_init(function()
  CHOOSER_INPUT = io.popen("while kill -0 $PPID && ! python3 -I choose_address.py chooser.json; do sleep 2; done", "w")
end)

-- An answer serves for the rest of its second, so that a burst of connections asks once.
local answers, second = {}, 0

local function this_seconds_answers()
  local now = core.now().sec
  if now ~= second then answers, second = {}, now end
  return answers
end

-- An address, "" for none, or nil if the chooser is down.
local function ask(pod, question)
  local socket, answer = core.tcp(), nil
  socket:settimeout(seconds + 1)
  if socket:connect("abns@" .. socket_name) and socket:send(pod .. " " .. question .. "\n") then
    answer = socket:receive("*l")
  end
  socket:close()
  return answer
end

core.register_action("choose_address", {"tcp-req"}, function(txn)
  local partner = txn:get_var("sess.anywhere") and "*" or txn:get_var("sess.partner") or "-"
  local question = txn:get_var("sess.name") .. " " .. partner .. (txn:get_var("sess.probe") and " judge" or " dial")
  local answer = this_seconds_answers()[question]
  if not answer then
    answer = ask(txn:get_var("sess.pod"), question)
    if answer ~= "" then this_seconds_answers()[question] = answer end
  end
  if answer then txn:set_var("sess.asked", true) end
  if answer and answer ~= "" then txn:set_var("sess.address", answer) end
end)
