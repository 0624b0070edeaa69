"""A worker's registration, against a real etcd."""

import asyncio
import base64
import logging
import re
from contextlib import asynccontextmanager

import httpx
import pytest

from cluster.test_membership import Etcd, free_port, until
from kvrelay_chaos.rig import wait_until
from kvrelay_common.etcd import Registry
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.process import cancel

KEY = base64.b64encode(b"/kvrelay/workers/ours").decode()


class Admin:
    def __init__(self, client):
        self.client = client

    def __call__(self, path, **body):
        return self.client.post(f"/v3/{path}", json=body).raise_for_status().json()

    def is_up(self):
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def log_in(self):
        self.client.headers.pop("authorization", None)
        self.client.headers["authorization"] = self("auth/authenticate", name="root", password="hush")["token"]

    def calls(self, method):
        counts = re.findall(rf'(?m)^grpc_server_started_total.*"{method}".* (\d+)$', self.client.get("/metrics").text)
        return sum(map(int, counts))

    async def sees_the_key_put_back(self):
        await until(lambda: self("kv/deleterange", key=KEY).get("deleted"))
        await until(lambda: self("kv/range", key=KEY).get("kvs"))


@pytest.fixture
def admin(tmp_path):
    etcd = Etcd(tmp_path, "--bcrypt-cost=4")
    with etcd.running(), httpx.Client(base_url=etcd.url, trust_env=False) as client:
        wait_until((admin := Admin(client)).is_up, "etcd")
        admin.url = etcd.url
        yield admin


@asynccontextmanager
async def registered(*urls, **options):
    async def address():
        return "127.0.0.1:1"

    task = asyncio.create_task(Registry(EtcdConfig(urls=urls, ttl_s=1, **options)).register("ours", address))
    yield
    await cancel(task)


def test_a_worker_stays_listed_as_authentication_comes_on_and_logs_in_only_when_it_must(admin, caplog):
    async def run():
        async with registered(admin.url, user="root", password="hush"):
            await admin.sees_the_key_put_back()
            admin("auth/user/add", name="root", password="hush")
            admin("auth/user/grant", user="root", role="root")
            admin("auth/enable")
            admin.log_in()
            await admin.sees_the_key_put_back()
            logins = admin.calls("Authenticate")
            await admin.sees_the_key_put_back()
            await admin.sees_the_key_put_back()
            assert admin.calls("Authenticate") == logins > 0
            admin("auth/user/changepw", name="root", password="hush")  # which ends every token
            admin.log_in()
            await admin.sees_the_key_put_back()
        assert "kvs" not in admin("kv/range", key=KEY)

    asyncio.run(run())
    assert "fails" not in caplog.text


def test_each_members_failure_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr("kvrelay_common.etcd._RETRY_S", 0.001)
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]

    async def run():
        async with registered(*urls):
            await until(lambda: urls[1] in caplog.text)
            await asyncio.sleep(0.1)

    asyncio.run(run())
    assert [record.args[0] for record in caplog.records if record.levelno == logging.WARNING] == urls
