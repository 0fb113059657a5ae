"""A DNS-over-TLS server that a test can break and mend."""

from contextlib import AsyncExitStack

from tests.lab.authority import server_context
from tests.lab.nameserver import Nameserver

_NAME = "dns.upstream.example"


class Upstream(Nameserver):
    """It answers from the world's records, on the world's thread."""

    def __init__(self, world, address):
        super().__init__()
        self.records, self.setting = world.dns.records, {"address": address, "tls_name": _NAME}
        self._call, self._servers, self._fault, self._writers = world.call, AsyncExitStack(), None, set()
        self.spoilt = 0  # handshakes and queries that met the fault

    def __enter__(self):
        tls, wrong = server_context(_NAME), server_context("someone.else.example")

        def choose_certificate(connection, *_):
            if self._fault == "bad_certificate":
                connection.context = wrong
                self.spoilt += 1

        tls.sni_callback = choose_certificate
        self._call(self._servers.enter_async_context(self.serving(self.setting["address"], tls=tls)))
        return self

    def __exit__(self, *_):
        self._call(self._servers.aclose())

    def fail(self, fault):
        """`silent` takes queries and answers none. `bad_certificate` also ends the connections that it has."""
        self._fault = fault
        if fault == "bad_certificate":
            self._call(self._hang_up())

    def recover(self):
        self._fault = None

    def answer(self, query):
        self.spoilt += bool(self._fault)
        return None if self._fault else super().answer(query)

    async def _hang_up(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _stream(self, reader, writer):
        self._writers.add(writer)
        try:
            await super()._stream(reader, writer)
        finally:
            self._writers.discard(writer)
