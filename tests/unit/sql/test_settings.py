"""Bad settings are refused before anything connects, in words that quote none of them."""

import base64
import json
import subprocess
import sys
from collections import defaultdict
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor_client.core.callbacks import Callback, Key
from executor_client.delivery.delivery import Contents, Delivery, Receiver
from executor_client.sql import SqlStore, StoreMisconfigured
from executor_client.sql.rows import Row
from executor_client.sql.sealing import Keyring, row_ids
from tests.unit.sql.sql_contract import NEW, OLD, whole

URL = "postgresql://agent:passw0rd@db.example/agent"
TEXT = st.text(st.characters() | st.sampled_from('\0\ud83d\ude00",\\'), max_size=4)
KEYS = st.builds(Key, TEXT, TEXT, TEXT, TEXT)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        (None, "must start with"),
        ("", "must start with"),
        ("mysql://agent:SECRET@db.example/agent", "must start with"),
        ("host=db.example password=SECRET", "must start with"),
        ("sqlite://", "must name a file"),
        ("sqlite://callbacks.db", "must name a file"),
        ("sqlite:///:memory:", "must name a file"),
        ("postgresql://agent:SECRET/agent", "postgresql://user:password@host"),
        (f"{URL}?channel_binding=SECRET", "channel_binding must be disable, prefer or require"),
        (f"{URL}?channel_binding=require&sslmode=disable", "needs TLS"),
        (f"{URL}?gssencmode=SECRET", "gssencmode must be disable, prefer or require"),
        (f"{URL}?gssencmode=require", "use sslmode=verify-full"),
        *((f"postgresql://agent:12{mark}SECRET@db.example/agent", "percent-encode") for mark in "@/?#[]"),
    ],
)
def test_a_bad_url(url, advice):
    with pytest.raises(StoreMisconfigured, match=advice) as failure:
        SqlStore(url, keys=OLD)
    assert "SECRET" not in whole(failure.value)


@pytest.mark.parametrize("keys", [None, "", " \n", []])
def test_a_missing_key(keys):
    with pytest.raises(StoreMisconfigured, match="needs an encryption key; make one with `openssl rand"):
        SqlStore(URL, keys=keys)


@pytest.mark.parametrize("bad", [None, "", "SECRET", "SECRETé", "SECRET" + "A" * 16 + "==", "SECRET00" * 8, b"S" * 32])
def test_a_bad_key(bad):
    with pytest.raises(StoreMisconfigured, match="key 2 is not 32 bytes in base64") as failure:
        SqlStore(URL, keys=[OLD, bad])
    assert "SECRET" not in whole(failure.value)


def test_a_key_is_the_same_in_either_alphabet_and_with_a_line_break():
    secret = b"\xfb\xff" * 16
    spellings = [base64.b64encode(secret).decode(), base64.urlsafe_b64encode(secret).decode() + "\n"]
    assert len(Keyring(spellings).ids) == 1


@pytest.mark.parametrize("keep", [3600, timedelta(0), timedelta(hours=-1)])
@pytest.mark.parametrize("argument", ["keep_finished", "expire_after"])
def test_a_bad_time_to_keep(argument, keep):
    with pytest.raises(StoreMisconfigured, match=f"{argument} must be a timedelta"):
        SqlStore(URL, keys=OLD, **{argument: keep})


@given(KEYS, KEYS, TEXT)
def test_any_text_is_sealed_and_opened_in_a_row_of_its_own(key, another, text):
    callback = Callback(key, text, text, text, text, text)
    assert Keyring([NEW, OLD]).open(Keyring(OLD).seal(callback, b"row")) == callback
    assert Keyring(OLD).seal(callback, b"row").ciphertext != Keyring(OLD).seal(callback, b"row").ciphertext
    assert (row_ids(key, text) == row_ids(another, text)) == (key == another)


@pytest.mark.parametrize("missing", ["asyncpg", "cryptography"])
def test_a_missing_library_names_the_extra(missing):
    script = f"import sys; sys.modules[{missing!r}] = None; import executor_client; print('thin', flush=True)\n"
    done = subprocess.run([sys.executable, "-c", script + "import executor_client.sql"], capture_output=True, text=True)
    assert done.stdout == "thin\n"
    assert "pip install '.[sql]'" in done.stderr


def test_a_queue_as_it_is_stored_today_opens_whole():
    """Never change this text: renaming or moving a field would keep stored queues from opening."""
    stored = (
        '{"last_position":9,"sequence":4,"lease":"ab","receiver":[6,9,3,false,100],'
        '"delivery":["id",4,[8,9],[6,9,3,false,100],true,2,"interrupted",[[8,9],true,3],true],'
        '"urgent_through":9,"end_position":9,"delivered_through":5,"wants_task":true,"was_updated":true,'
        '"is_stuck":true,"is_gone":true,"has_ended":true,"has_heard_end":true,"lingers":true,'
        '"signer":"cd","publishers":{"ef":1}}'
    )
    sealed = Keyring(OLD).seal(Callback(Key("task", "config"), URL), b"row")
    row = Row.read(defaultdict(int, sealed._asdict() | {"queue": stored}), Keyring(OLD))
    receiver = Receiver(gap=6, pieces_of=9, pieces_sent=3, takes_snapshots=False, body_bytes=100)
    contents = Contents(positions=(8, 9), is_snapshot=True, piece=3)
    assert row.delivery == Delivery(
        "id", 4, [8, 9], receiver, True, attempts=2, state="interrupted", contents=contents, is_restated=True
    )
    [(_, saved)] = row.changes(0)
    assert json.loads(saved[3]).items() >= json.loads(stored).items()
