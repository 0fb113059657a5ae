"""A steady flow of tasks with callbacks, none of which may fail."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.lab.example_agent import ask_agent
from tests.lab.node import get
from tests.lab.waiting import eventually


def address_of(namespace, service="executor"):
    return get("service", "-n", namespace, service)["spec"]["clusterIP"]


@contextmanager
def steady_flow(world, *agents, pause=0.2):
    """Every request to these addresses is answered, and every task's end reaches its receiver."""
    stop, paths, failures = threading.Event(), [], []

    def send():
        while not stop.wait(pause):
            for agent in agents:
                paths.append(f"/{secrets.token_hex()}")
                try:
                    failure = ask_agent(agent, f"https://hooks.partner.example{paths[-1]}").get("error")
                except httpx.TransportError as error:
                    failure = {"message": repr(error)}
                if failure:
                    failures.append(f"{time.strftime('%T')} {agent}: {failure['message']}")

    def missing():
        ended = {request.target for request in list(world.receiver.requests) if b"TASK_STATE_COMPLETED" in request.body}
        return set(paths) - ended

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            eventually(lambda: len(paths) > 5 or sending.done())
            yield
        finally:
            stop.set()
    sending.result()
    assert not failures, f"{len(failures)} of {len(paths)} failed, from {failures[0]} to {failures[-1]}"
    eventually(lambda: not missing(), 30, pause=1)
    print(f"{len(paths)} tasks, none lost")
