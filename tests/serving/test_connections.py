"""The limits on an HTTP port's connections, before an app that only counts a body's bytes."""

import asyncio
import http.client
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from draftgate.gate import connections
from draftgate.gate.connections import HttpPort
from draftgate.gate.options import PortOptions
from tests.support.gate import gate_before
from tests.support.triton import PATIENCE, eventually

GET = b"GET / HTTP/1.1\r\nhost: test\r\n\r\n"
HEAD = b"POST / HTTP/1.1\r\nhost: test\r\ncontent-length: 9\r\n\r\n"
HELD, RELEASED = threading.Event(), threading.Event()


async def app(scope, receive, send):
    if scope["path"] == "/held":
        HELD.set()
        await asyncio.to_thread(RELEASED.wait, PATIENCE)
    try:
        size = 0 if scope["path"] == "/refused" else len(await Request(scope, receive).body())
    except ClientDisconnect:
        return
    await Response(f"<{size}>", 413 if scope["path"] == "/refused" else 200)(scope, receive, send)


@contextmanager
def port(tls=None, **options):
    """Yields a function that connects to it."""
    listener, loop = socket.create_server(("127.0.0.1", 0)), uvloop.new_event_loop()
    address, thread = listener.getsockname(), threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def opened():
        made = HttpPort(app, listener, PortOptions.parse(options), tls)
        await made.open()
        return made

    made = asyncio.run_coroutine_threadsafe(opened(), loop).result()
    with ExitStack() as clients:
        yield lambda: clients.enter_context(socket.create_connection(address, PATIENCE))
    asyncio.run_coroutine_threadsafe(made.close(), loop).result(PATIENCE)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


@pytest.mark.parametrize(
    "said", [b"", b"GET / HTTP/1.1\r\nhost: te", GET + b"GET /", HEAD, GET + HEAD]
)
def test_a_connection_that_owes_a_request_is_closed(said):
    with port(client_timeout_seconds=0.2) as connect:
        connection = connect()
        connection.sendall(said)
        assert connection.makefile("rb").read().count(b"200 OK") == said.count(GET)


def test_so_is_one_that_never_begins_its_handshake():
    with port(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), client_timeout_seconds=0.2) as connect:
        connection = connect()
        connection.settimeout(30)  # the event loop's own limit is a minute
        assert connection.recv(1) == b""


def test_past_the_limit_a_connection_is_refused_unless_a_silent_one_can_give_way(monkeypatch):
    monkeypatch.setattr(connections, "_GRACE_SECONDS", PATIENCE)
    with port(max_connections=2) as connect:
        busy, silent = connect(), connect()
        busy.sendall(b"POST /held HTTP/1.1\r\nhost: test\r\ncontent-length: 2\r\n\r\nab")
        assert HELD.wait(PATIENCE)
        status, body = reply_on(connect())
        assert (status, b"too many connections" in body) == (503, True)

        monkeypatch.setattr(connections, "_GRACE_SECONDS", 0)
        later = connect()
        later.sendall(GET)
        assert (reply_on(later), silent.recv(1)) == ((200, b"<0>"), b"")
        RELEASED.set()
        assert reply_on(busy) == (200, b"<2>")


def test_the_grpc_port_refuses_connections_past_the_limit(shared_server):
    with gate_before(shared_server, max_connections=2) as gate, ExitStack() as clients:
        address, greetings = ("127.0.0.1", gate.address.grpc_port), []
        for _ in range(3):
            connection = clients.enter_context(socket.create_connection(address, PATIENCE))
            greetings.append(bool(connection.recv(99)))
    assert greetings == [True, True, False]


def test_a_closed_connection_gives_its_place_back(monkeypatch):
    monkeypatch.setattr(connections, "_GRACE_SECONDS", PATIENCE)

    def served():
        with connect() as connection:
            connection.sendall(GET)
            return connection.recv(99).startswith(b"HTTP/1.1 200")

    with port(max_connections=2) as connect:
        for _ in range(10):
            eventually(served)


@pytest.mark.parametrize("head", ["HTTP/1.1", "HTTP/1.1\r\nconnection: close", "HTTP/1.0"])
def test_a_client_that_sends_a_refused_body_whole_still_reads_the_refusal(head):
    size = 20_000_000
    with port() as connect:
        connection = connect()
        connection.sendall(f"POST /refused {head}\r\ncontent-length: {size}\r\n\r\n".encode())
        connection.sendall(bytes(size))
        assert reply_on(connection)[0] == 413


def test_endless_headers_are_refused():
    with port() as connect:
        connection = connect()
        connection.sendall(b"GET / HTTP/1.1\r\nname: " + b"x" * 65_600)
        assert reply_on(connection) == (400, b"A request's headers take at most 65536 bytes.")


def test_an_offer_to_upgrade_is_declined_and_its_body_is_read():
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    with port() as connect:
        connection = connect()
        for _ in range(2):
            connection.sendall(b"POST / HTTP/1.1\r\n%bcontent-length: 3\r\n\r\nabc" % offer)
            assert reply_on(connection) == (200, b"<3>")
