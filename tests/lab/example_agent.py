"""Talking to the example agent."""

import secrets

import httpx

from tests.lab.waiting import eventually


def ask_agent(address, callback_url, **config):
    """Send the example agent a message with a callback. Gives the JSON-RPC response."""
    message = {"messageId": secrets.token_hex(), "role": "ROLE_USER", "parts": [{"text": "hello"}]}
    params = {"message": message, "configuration": {"taskPushNotificationConfig": {"url": callback_url, **config}}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    url = httpx.URL(scheme="http", host=address, port=8080)
    return httpx.post(url, json=request, headers={"A2A-Version": "1.0"}, timeout=30, verify=False).json()


def final_event(world, path):
    """The request that told a receiver of a completed task, if it has come."""
    return next((request for request in world.received(path) if b"TASK_STATE_COMPLETED" in request.body), None)


def deliver(world, address, host):
    """Have the agent complete a task with a callback at this host. Gives the request that arrived."""
    path = f"/{secrets.token_hex()}"
    response = ask_agent(address, f"https://{host}{path}")
    assert "result" in response, response
    return eventually(lambda: final_event(world, path), 30)
