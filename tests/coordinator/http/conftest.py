"""Clusters with an HTTP front, and the clients that reach it."""

import json
import socket
import warnings
from contextlib import ExitStack, closing, contextmanager

import httpx
import openai
import pytest

from kvrelay_common.network import split_address
from support import Pair


class Front:
    """A coordinator's HTTP side: through the official package, as plain requests, and as a bare socket."""

    def __init__(self, coordinator):
        assert coordinator.address
        self.coordinator, self.address = coordinator, coordinator.options["http"]
        self.http = httpx.Client(base_url=f"http://{self.address}", trust_env=False, timeout=60)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"http://{self.address}/v1", api_key="none", max_retries=0, http_client=transport
        )

    def close(self):
        self.http.close()
        self.openai.close()

    def complete(self, prompt="Hi", *, model="any", stream=False, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI is retiring the route
            return self.openai.completions.create(model=model, prompt=prompt, stream=stream, extra_body=fields)

    def chat(self, messages="Hi", *, model="any", stream=False, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(model=model, messages=messages, stream=stream, extra_body=fields)

    def assembled(self, messages="Hi", *, model="any", **fields):
        """A streamed chat, as OpenAI's SDK puts it together."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        with self.openai.chat.completions.stream(model=model, messages=messages, extra_body=fields) as stream:
            return stream.until_done().current_completion_snapshot

    def stream(self, body, path="/v1/completions"):
        return self.http.stream("POST", path, json={"prompt": "Hi", "stream": True, **body})

    def connect(self, body=None, *, length=None):
        """A socket on which a completion has been asked for."""
        data = b"" if body is None else json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection = socket.create_connection(split_address(self.address), timeout=30)
        connection.sendall(head.encode() + data)
        return connection


@pytest.fixture(scope="module")
def front_of():
    with ExitStack() as stack:
        yield lambda coordinator: stack.enter_context(closing(Front(coordinator)))


@pytest.fixture(scope="module")
def module_pair(module_rig, tiny):
    return Pair.start(module_rig, tiny(), ctx=4096, slots=2, coordinator={"http": "127.0.0.1:0", "max_queue": 2})


@pytest.fixture(scope="module")
def module_front(module_pair, front_of):
    return front_of(module_pair.coordinator)


@pytest.fixture
def front(module_front, pair):
    return module_front


@pytest.fixture
def handing_off(pair):
    """A stream that starts in the block gets its second token only once the coordinator has verified its handoff.

    The tokens that come before that are passed on all at once.
    """

    @contextmanager
    def block():
        before = pair.client.status().handoffs
        pair.decode.faults.hold("hang", True)
        yield
        pair.coordinator.wait_for(lambda status: status.handoffs > before, "the handoff")
        pair.decode.faults.release("hang")

    return block
