"""One cluster of three models, which several teams share."""

import json
import shutil
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from coordinator.observe.watched import Scrape, bearer
from hosting import HostNode
from kvrelay import Client
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import Rig, wait_until

KEYS = {
    "ann": {"models": ["small"], "private-cache": True},
    "bob": {"private-cache": True},
    "cy": {},
    "indexer": {"models": ["vectors"], "tokens-per-minute": 1000},
    "vip": {"priority": -5},
    "batch": {"priority": 5},
    "brief": {"max-tokens": 6},
    "two": {"max-running": 2},
    "metered": {"tokens-per-minute": 600},
    "spender": {"tokens-per-minute": 60},
    "leaver": {"max-running": 1},
}


class Teams:
    """Clients of the cluster by the name of their key. "plain" is an --api-key, and "operator" the cluster token."""

    def __init__(self, rig, tiny, stack):
        self._stack, self._path, both = stack, rig.folder / "keys.toml", {"cluster_token": "sk-operator"}
        self.write_keys(KEYS)
        self.small = rig.worker(tiny(), "both", alias="small,chat", ctx=4096, slots=4, **both)
        rig.worker(tiny("gemma3"), "both", alias="hidden,chat", ctx=512, **both)
        (offered := rig.folder / "models").mkdir()
        tiny_models.write_encoder(offered / "hidden-embedder.gguf")
        (offered / "hidden-embedder.toml").write_text('alias = ["vectors"]')
        shutil.copy(tiny(), offered / "hidden-default.gguf")
        self.host = stack.enter_context(HostNode(rig.folder, str(offered), **both))
        front = {"http": "127.0.0.1:0", "keys": str(self._path), "api_key": "sk-plain", "log_format": "json"}
        self.coordinator = rig.coordinator(
            [*rig.workers, self.host.address], default_model="hidden-default", **front, **both
        )
        self.coordinator.wait_ready()
        self.url = f"http://{self.coordinator.options['http']}"
        self._transport = stack.enter_context(httpx.Client(base_url=self.url, trust_env=False, timeout=60))

    def write_keys(self, keys):
        lines = []
        for name, rules in keys.items():
            lines += [f"[{name}]", *(f"{k} = {json.dumps(v)}" for k, v in {"key": f"sk-{name}", **rules}.items())]
        self._path.write_text("\n".join(lines))

    def grpc(self, name):
        return self._stack.enter_context(Client(self.coordinator.address, api_key=f"sk-{name}"))

    def openai(self, name):
        transport = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=f"sk-{name}", max_retries=0, http_client=transport)
        return self._stack.enter_context(client)

    def anthropic(self, name):
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        client = anthropic.Anthropic(base_url=self.url, api_key=f"sk-{name}", max_retries=0, http_client=transport)
        return self._stack.enter_context(client)

    def get(self, name, path):
        return self._transport.get(path, headers=bearer(f"sk-{name}"))

    def post(self, name, path, headers=(), **body):
        return self._transport.post(path, json=body, headers={**bearer(f"sk-{name}"), **dict(headers)})

    def scrape(self):
        return Scrape(self.get("operator", "/metrics"))

    def running(self, name, **options):
        """A stream that has begun, and goes on until it is cancelled."""
        self.small.faults.hold("slow", 0.05)
        stream = self.grpc(name).stream("Hi", model="small", max_tokens=4000, ignore_eos=True, **options)
        next(stream)
        return stream

    def logged(self, request_id):
        """The line with which a request ended."""

        def look():
            entries = map(json.loads, self.coordinator.log().split("\n")[:-1])
            return next((e for e in entries if e.get("request_id") == request_id and "outcome" in e), None)

        return wait_until(look, f"the end of {request_id}")


@pytest.fixture(scope="package")
def package_teams(tmp_path_factory, tiny):
    with Rig(tmp_path_factory.mktemp("teams")) as rig, ExitStack() as stack:
        yield Teams(rig, tiny, stack)


@pytest.fixture
def teams(package_teams):
    yield package_teams
    package_teams.small.faults.heal()
    package_teams.coordinator.wait_idle()
    wait_until(lambda: not package_teams.coordinator.client.requests(), "every request's end")
    log = package_teams.coordinator.log()
    assert "Traceback" not in log and "sk-" not in log.replace("Task-", ""), log
