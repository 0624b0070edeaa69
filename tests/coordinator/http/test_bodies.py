"""Uploads: what they may hold together, that they hold it no longer than needed, and clients that ask for HTTP/2."""

import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import pytest

import kvrelay
from kvrelay_chaos.rig import wait_until
from kvrelay_common.limits import MAX_MESSAGE_BYTES
from kvrelay_common.network import split_address
from kvrelay_coordinator.api.http.body import MAX_UPLOAD_BYTES

LARGE = "a" * (12 << 20)
# As curl --http2 sends them.
UPGRADE = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def test_refused_and_abandoned_bodies_do_not_stay(front, pair):
    def too_many_choices_over_grpc():
        with pytest.raises(kvrelay.InvalidRequestError):
            pair.client.generate(LARGE, n=0)

    def abandoned():
        with front.connect(length=len(LARGE) + 1) as connection:
            connection.sendall(LARGE.encode())

    def refused(body):
        return lambda: front.http.post("/v1/completions", content=body).status_code == 400 or pytest.fail("accepted")

    ways = [
        refused(LARGE),
        refused(f'{{"prompt": "{LARGE}", "n": "two"}}'),
        refused(f'{{"prompt": "{LARGE}", "n": 0}}'),
        lambda: front.http.post("/v1/responses", content=f'{{"input": "{LARGE}", "stream": true}}'),
        abandoned,
        too_many_choices_over_grpc,
    ]
    memory = psutil.Process(pair.coordinator.child.process.pid).memory_info
    for way in ways:  # the first use of each fills some caches
        way()
    before = memory().rss
    for way in ways * 4:
        way()
    # The last refusal reaches its client before its handler has let go of the request.
    wait_until(lambda: memory().rss - before < 3 * len(LARGE), "the bodies to be freed", timeout_s=3)


def test_uploads_are_bounded_together_and_small_ones_still_pass(front):
    almost = b" " * (MAX_MESSAGE_BYTES - 1)
    with ExitStack() as stack:
        connections = []
        for _ in range(MAX_UPLOAD_BYTES // MAX_MESSAGE_BYTES + 1):
            connections.append(stack.enter_context(front.connect(length=MAX_MESSAGE_BYTES)))
            connections[-1].sendall(almost)
        (refused,), _, _ = select.select(connections, [], [], 30)
        status, body = response_on(refused)
        assert (status, body["error"]["code"]) == (429, "overloaded")
        assert front.complete(max_tokens=1).usage.completion_tokens == 1
    assert front.http.post("/tokenize", content=b'{"content": "a"}' + almost[100:]).json()["count"] == 1


@pytest.mark.parametrize("ending", ["", "Connection: close\r\n"])
def test_a_request_to_upgrade_keeps_its_body(front, ending):
    head, body = f"POST /tokenize HTTP/1.1\r\nHost: test\r\n{UPGRADE}", '{"content": "abc"}'
    with socket.create_connection(split_address(front.address), timeout=30) as connection:
        for parts in (
            [f"{head}Content-Length: {len(body)}\r\n\r\n{body}"],
            [head, "Transfer-Encoding: chunked\r\n\r\n", f"{len(body):x}\r\n{body}\r\n0\r\n\r\n"],
            [f"{head}{ending}Content-Length: {len(body)}\r\n\r\n", body],
        ):
            for part in parts:
                connection.sendall(part.encode())
            status, answer = response_on(connection)
            assert (status, answer["count"]) == (200, 3)
