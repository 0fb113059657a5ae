"""What every CallbackStore must do. Subclass StoreContract and supply a `store` fixture: empty, and entered."""

import asyncio
from dataclasses import replace

import pytest

from executor_client.core.callbacks import Callback, Key
from executor_client.delivery.events import silent_end

LIMIT = 16


def callback(task_id="task", config_id="config", owner="alice", instance="", **fields):
    return Callback(Key(task_id, config_id, owner, instance), **{"url": "https://hooks.example.com/a2a", **fields})


async def finish(store, task_id):
    store.append(task_id, silent_end(asyncio.get_running_loop().time()))
    await store.stored(task_id)


class StoreContract:
    async def test_every_field_comes_back(self, store):
        full = callback(instance="acme", token="t0ken", scheme="Bearer", credentials="s3cret", version="0.3")
        assert await store.put(full, LIMIT) is True
        assert await store.get(full.key) == full
        assert list(await store.list("task")) == [full]

    @pytest.mark.parametrize("text", ["", "'; DROP TABLE callbacks; --", "%_\\", "line\r\nbreak", "ünï😀", "x" * 256])
    async def test_text_stays_text(self, store, text):
        odd = callback("task" + text[:200], text, text, text, url="https://example.com/" + text, token=text)
        await store.put(odd, LIMIT)
        await store.put(callback("other"), LIMIT)
        assert await store.get(odd.key) == odd
        assert list(await store.list(odd.key.task_id)) == [odd]

    async def test_what_is_not_there_is_no_error(self, store):
        await store.delete(callback().key)
        await finish(store, "task")
        assert await store.get(callback().key) is None
        assert not await store.list("task")

    async def test_the_same_key_replaces(self, store):
        await store.put(callback(token="old"), LIMIT)
        await store.put(new := callback(url="https://new.example.com/"), LIMIT)
        assert list(await store.list("task")) == [new]

    @pytest.mark.parametrize(
        "other", [{"task_id": "other"}, {"owner": "mallory"}, {"instance": "other"}, {"config_id": "CONFIG"}]
    )
    async def test_a_config_id_reaches_nobody_elses_callback(self, store, other):
        mine, theirs = callback(), callback(**other, url="https://mallory.example.com/")
        await asyncio.gather(store.put(mine, LIMIT), store.put(theirs, LIMIT))
        assert (await store.get(mine.key), await store.get(theirs.key)) == (mine, theirs)
        await store.delete(theirs.key)
        assert (await store.get(mine.key), await store.get(theirs.key)) == (mine, None)

    async def test_the_cap_holds_under_concurrent_calls_by_any_owners(self, store):
        racing = [callback(config_id=str(n), owner=str(n % 3)) for n in range(3 * LIMIT)]
        accepted = await asyncio.gather(*(store.put(each, LIMIT) for each in racing))
        assert sum(accepted) == LIMIT
        assert set(await store.list("task")) == {each for each, kept in zip(racing, accepted, strict=True) if kept}
        assert await store.put(callback("other"), LIMIT)

    async def test_an_update_does_not_count_twice(self, store):
        assert all(await asyncio.gather(*(store.put(callback(token=str(n)), 2) for n in range(8))))
        assert await store.put(callback(config_id="second"), 2)
        assert await store.put(callback(token="at the cap"), 2)
        assert (await store.get(callback().key)).token == "at the cap"

    async def test_a_delete_makes_room(self, store):
        await store.put(callback(), 1)
        assert await store.put(callback(config_id="second"), 1) is False
        await store.delete(callback().key)
        assert await store.put(callback(config_id="second"), 1)

    async def test_finishing_removes_or_marks_the_callbacks_of_one_task(self, store):
        ended, running = {callback(), callback(owner="bob")}, callback("other")
        for each in (*ended, running):
            await store.put(each, LIMIT)
        await finish(store, "task")
        await finish(store, "task")
        assert set(await store.list("task")) in (set(), {replace(each, finished=True) for each in ended})
        assert await store.get(callback().key) in (None, callback(finished=True))
        assert await store.get(running.key) == running
