"""Limits on headers, stalled connections, concurrent uploads and long polls."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import uvicorn
import uvloop
from sqlalchemy import delete
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.server import ServerState

from benchmarks.stack import wait_until
from motionboard.app import connections, long_polling, multipart
from motionboard.app.connections import HEADER_TIMEOUT_S, MAX_HEADER_BYTES, TRANSFER_TIMEOUT_S
from motionboard.store.jobs import queue as job_queue
from motionboard.store.storage.temporary_directories import INCOMING
from motionboard.store.tables import Job
from tests.support.in_process_site import on_sqlite
from tests.support.servers import create_empty_board

GET = b"GET / HTTP/1.1\r\nHost: test\r\n"
POST = b"POST / HTTP/1.1\r\nHost: test\r\n"


def run_in_event_loop(test):
    @wraps(test)
    def run_test(*arguments, **fixtures):
        uvloop.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run_test


async def wait_until_async(condition):
    while not condition():
        await asyncio.sleep(0.001)


@asynccontextmanager
async def start_server(max_connections=100):
    """Serve an application that reads each request body, and never responds to /poll."""
    tracker, state, writers = connections.ConnectionTracker(max_connections), ServerState(), []

    async def respond(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/poll":
            await Request(scope, receive).receive()
        await Response(bytes(2**25 if scope["path"] == "/large" else 0))(scope, receive, send)

    async def connect(request=b""):
        reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
        writers.append(writer)
        writer.write(request)
        return reader, writer

    def count_open_after(seconds):
        tracker.close_expired(time.monotonic() + seconds)
        return sum(not item.transport.is_closing() for item in state.connections)

    config = uvicorn.Config(respond, log_config=None, ws="none")
    options = {"config": config, "server_state": state, "app_state": {}}
    create_protocol = partial(connections.LimitedProtocol, tracker, **options)
    listener = await asyncio.get_running_loop().create_server(create_protocol, "127.0.0.1", 0)
    try:
        yield SimpleNamespace(connect=connect, state=state, count_open_after=count_open_after)
    finally:
        for writer in writers:
            writer.transport.abort()
        listener.close()
        await wait_until_async(lambda: not state.connections)


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_oversized_headers_get_431(server):
    def get_status(header_bytes):
        with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
            start = b"GET /healthz HTTP/1.1\r\nHost: test\r\nX-Padding: "
            connection.sendall(start.ljust(header_bytes - 4, b"x") + b"\r\n\r\n")
            return int(connection.recv(100).split()[1])

    sizes = MAX_HEADER_BYTES, MAX_HEADER_BYTES + 1, 8 * 2**20
    assert [get_status(size) for size in sizes] == [200, 431, 431]


@pytest.mark.parametrize(
    ("request_bytes", "reason"),
    [
        (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"x" * 200_000, "headers too"),
        ((GET + b"\r\n") * 100, "too many pipelined"),
    ],
    ids=["trailers", "pipeline"],
)
@run_in_event_loop
async def test_unbounded_request_data_closes_the_connection(request_bytes, reason, caplog):
    async with start_server() as server:
        _, writer = await server.connect(request_bytes)
        await wait_until_async(lambda: server.count_open_after(0) == 0 and reason in caplog.text)
        assert server.state.total_requests <= 1
        writer.close()


@run_in_event_loop
async def test_stalled_connections_time_out_and_long_polls_do_not(caplog):
    async with start_server() as server:
        await server.connect()
        await server.connect(GET + b"X-Unfinished: ")
        await server.connect(POST + b"Content-Length: 1000000\r\n\r\nstalled")
        await server.connect(b"GET /poll HTTP/1.1\r\nHost: test\r\n\r\n")
        await wait_until_async(lambda: len(server.state.tasks) == 2)
        assert server.count_open_after(0) == 4
        assert server.count_open_after(HEADER_TIMEOUT_S + 1) == 2
        assert server.count_open_after(TRANSFER_TIMEOUT_S + 1) == 1
        assert server.count_open_after(3600) == 1
    assert "header timeout (2)" in caplog.text
    assert "body timeout (1)" in caplog.text


@pytest.mark.parametrize(("sent_bytes", "expected_open"), [(100, 0), (20_000, 1)])
@run_in_event_loop
async def test_only_enough_body_data_renews_the_timeout(monkeypatch, sent_bytes, expected_open):
    async with start_server() as server:
        _, writer = await server.connect(POST + b"Content-Length: 1000000\r\n\r\n")
        await wait_until_async(lambda: server.state.tasks)
        [connection] = server.state.connections
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + TRANSFER_TIMEOUT_S)
        monkeypatch.setattr(connections, "time", clock)
        received = []
        on_body = connection.cycle.message_event.set
        connection.cycle.message_event.set = lambda: (received.append(True), on_body())
        writer.write(bytes(sent_bytes))
        await wait_until_async(lambda: received)
        assert server.count_open_after(TRANSFER_TIMEOUT_S + 1) == expected_open


@run_in_event_loop
async def test_a_response_that_is_never_read_times_out(caplog):
    async with start_server() as server:
        await server.connect(b"GET /large HTTP/1.1\r\nHost: test\r\n\r\n")
        await wait_until_async(lambda: server.state.total_requests)
        assert server.count_open_after(0) == 1
        assert server.count_open_after(HEADER_TIMEOUT_S + 1) == 1
        assert server.count_open_after(TRANSFER_TIMEOUT_S + 1) == 0
    assert "response timeout (1)" in caplog.text


@pytest.mark.parametrize("flood", [b"", POST + b"Content-Length: 9\r\n\r\n"], ids=["idle", "body"])
@run_in_event_loop
async def test_a_full_server_evicts_stale_connections(flood, caplog):
    async with start_server(max_connections=20) as server:
        poll, _ = await server.connect(b"GET /poll HTTP/1.1\r\nHost: test\r\n\r\n")
        for _ in range(50):
            await server.connect(flood)
        reader, _ = await server.connect(GET + b"\r\n")
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        assert server.count_open_after(0) == 20
        # Idle connections are evicted before any request in progress.
        assert poll.at_eof() == bool(flood)
    assert "limit of 20 connections (32)" in caplog.text


@on_sqlite
def test_stalled_uploads_use_only_their_own_accounts_slots(site, tiny_benchmark, monkeypatch):
    monkeypatch.setattr(multipart, "_UPLOAD_SLOT_TIMEOUT_S", 0.01)
    board, owner = create_empty_board(site, tiny_benchmark), site.create_account()
    request = (
        f"POST /api/v1/benchmarks/{board.name}/submissions HTTP/1.1\r\nHost: test\r\n"
        f"Authorization: Bearer {owner.token}\r\nContent-Length: 1000\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    )

    def count_uploads():
        return sum(path.is_dir() for path in (site.home / INCOMING).glob("*"))

    with ExitStack() as stack:
        for _ in range(multipart.MAX_CONCURRENT_UPLOADS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", site.port)))
            connection.sendall(request.encode())
        wait_until(lambda: count_uploads() == multipart.MAX_CONCURRENT_UPLOADS)
        for response in (
            owner.post_predictions(board),
            owner.call_api("PUT", "/uploads/any/files/0", content=b"x"),
        ):
            assert response.status_code == 503
            assert "10 uploads in progress" in response.text
        assert site.create_account().post_predictions(board).status_code == 202
    wait_until(lambda: count_uploads() == 0)
    assert owner.post_predictions(board).status_code == 202


@on_sqlite
def test_long_polls_share_one_query(site, tiny_benchmark, monkeypatch):
    board, owner, queried = create_empty_board(site, tiny_benchmark), site.create_account(), []
    ids = [owner.enqueue_predictions(board, method=f"Method {index}") for index in range(3)]
    find_pending = job_queue.find_pending_submissions

    def record_query(site, submission_ids):
        queried.append(set(submission_ids))
        return find_pending(site, submission_ids)

    monkeypatch.setattr(job_queue, "find_pending_submissions", record_query)
    with ThreadPoolExecutor(3) as pool:
        polls = [pool.submit(owner.get_report, item, wait=55) for item in ids]
        wait_until(lambda: set(ids) in queried)
        owner.call_api("POST", f"/submissions/{ids[0]}/cancel")
        assert polls[0].result()["status"] == "cancelled"
        assert not any(poll.done() for poll in polls[1:])
        with site.site.begin_transaction() as session:
            session.execute(delete(Job))


@run_in_event_loop
async def test_a_long_poll_ends_with_its_client_or_a_query_error():
    messages, errors = asyncio.Queue(), []
    app = SimpleNamespace(state=SimpleNamespace(site=None, pollers={}))
    request = Request({"type": "http", "app": app}, messages.get)

    def find_pending(_site, ids):
        if errors and isinstance(ids, set):
            raise errors[0]
        return set(ids)

    messages.put_nowait({"type": "http.disconnect"})
    await long_polling.wait_while_pending(request, find_pending, 1, 3600)
    errors.append(OSError("no database"))
    with pytest.raises(OSError, match="no database"):
        await long_polling.wait_while_pending(request, find_pending, 1, 3600)
