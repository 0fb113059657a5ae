"""The manual's steps for a laptop, each in a process of its own, on a machine that has nothing but itself."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

from tests.lab import REPOSITORY
from tests.lab.manual import blocks
from tests.lab.network import machine, within
from tests.lab.waiting import eventually

PLACE = "docs/client.md#on-a-laptop"
IN_THE_AGENT, RECEIVER = blocks(PLACE, "python")
[SEND] = blocks(PLACE, "sh")


@contextmanager
def running(source, file):
    """Gives a function that reads all that the program has printed."""
    file.write_text(source)
    with (log := file.with_suffix(".log")).open("w") as output:
        command = [sys.executable, file]
        process = within("laptop", lambda: subprocess.Popen(command, stdout=output, stderr=output))
    try:
        yield log.read_text
    finally:
        process.kill()
        process.wait()


def shell(script):
    return within("laptop", lambda: subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=60))


def test_callbacks_reach_a_local_receiver_that_no_caller_can_name(tmp_path):
    example = (REPOSITORY / "examples/agent/agent.py").read_text()
    source, replaced = re.subn(r"^guard = .*", IN_THE_AGENT, example, flags=re.MULTILINE)
    assert replaced == 1
    with machine("laptop"), running(source, tmp_path / "agent.py") as agent:
        eventually(lambda: "startup complete" in agent())
        assert "HELLO" in shell(SEND).stdout
        eventually(lambda: "category=connect_failed" in agent())

        with running(RECEIVER, tmp_path / "receiver.py") as receiver:
            eventually(lambda: shell("curl http://127.0.0.1:9000/").returncode == 0)
            task_id = json.loads(shell(SEND).stdout)["result"]["task"]["id"]
            eventually(lambda: re.search(f"^t0ken .*{task_id}.*TASK_STATE_COMPLETED", receiver(), re.MULTILINE))
            eventually(lambda: f"category=delivered task='{task_id}'" in agent())
            for url, category in [("http://127.0.0.1:9000", "scheme"), ("https://127.0.0.1", "loopback")]:
                assert f"({category})" in shell(SEND.replace("https://hooks.example.com", url)).stdout
    assert "Traceback" not in agent()
