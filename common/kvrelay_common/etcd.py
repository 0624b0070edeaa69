"""The list of workers in etcd: each keeps a key under a lease, and coordinators watch the keys.

It speaks etcd's JSON gateway. Nothing here ends because etcd is down: it tries the next member, and goes on trying.
"""

import asyncio
import base64
import itertools
import json
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, NoReturn

import aiohttp

from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.network import split_address

log = logging.getLogger(__name__)

_CALL_S = 3.0
_RETRY_S = 0.5
_LEAVE_S = 1.0
# A watch on a member that has gone silent looks like one on a quiet cluster, so each is replaced after this long.
_WATCH_S = 15.0
_MAX_LINE_BYTES = 16 << 20
# The gateway gives gRPC's status codes. A token that is missing or stale gets the first or the last.
_INVALID_ARGUMENT, _PERMISSION_DENIED, _FAILED_PRECONDITION, _UNAUTHENTICATED = 3, 7, 9, 16


class _RefusedError(Exception):
    """etcd answered with an error."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def _code_of(error: object) -> int | None:
    """The status code in the JSON of an error. Some versions give that of a stream another name."""
    return error.get("code", error.get("grpc_code")) if isinstance(error, dict) else None


def _refusal(status: int, body: str) -> _RefusedError:
    try:
        answer = json.loads(body)
        code = _code_of(answer) or _code_of(answer["error"])
    except (ValueError, LookupError, TypeError):
        code = None
    return _RefusedError(f"{status} {body[:200].strip()}", code)


_FAILURES = (aiohttp.ClientError, OSError, ValueError, LookupError, _RefusedError)


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _Member:
    """The calls to one member of the etcd cluster."""

    def __init__(self, config: EtcdConfig, session: aiohttp.ClientSession, url: str) -> None:
        self._config, self._session, self.url = config, session, url
        # A member that is cut off from the others then ends its watches.
        self._headers = {"grpc-metadata-hasleader": "true"}
        self._has_logged_in = False

    async def _log_in(self) -> None:
        self._headers.pop("authorization", None)
        try:
            answer = await self._call("auth/authenticate", name=self._config.user, password=self._config.password)
            self._headers["authorization"] = answer["token"]
        except _RefusedError as error:
            if error.code != _FAILED_PRECONDITION:  # authentication is not on yet, so calls need no token
                raise
        self._has_logged_in = True

    async def call(self, path: str, **request: object) -> dict[str, Any]:
        """Makes a call with one answer. A login is slow by design, so its token is kept until etcd refuses it."""
        if not self._config.user:
            return await self._call(path, **request)
        if self._has_logged_in:
            try:
                return await self._call(path, **request)
            except _RefusedError as error:
                if error.code not in (_INVALID_ARGUMENT, _UNAUTHENTICATED):
                    raise
        await self._log_in()
        return await self._call(path, **request)

    async def stream(self, path: str, **request: object) -> AsyncGenerator[dict[str, Any], None]:
        url = f"{self.url}/v3/{path}"
        async with self._session.post(
            url, json=request, headers=self._headers, allow_redirects=False, ssl=self._config.context or True
        ) as response:
            if response.status != 200:
                raise _refusal(response.status, await response.text())
            async for line in response.content:
                if "error" in (message := json.loads(line)):
                    raise _RefusedError(str(message["error"]), _code_of(message["error"]))
                yield message.get("result", message)

    async def _call(self, path: str, **request: object) -> dict[str, Any]:
        async with asyncio.timeout(_CALL_S), aclosing(self.stream(path, **request)) as answers:
            async for answer in answers:
                return answer
        raise _RefusedError("an empty answer")


class Registry:
    """One process's use of the list: a worker registers in it, and a coordinator follows it."""

    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        self._folder = f"{config.prefix.rstrip('/')}/workers/".encode()
        self._is_up = False
        # What has been logged of each member since etcd last answered.
        self._failures: dict[str, str] = {}
        self._lease: str | None = None

    async def _keep_trying(self, work: Callable[[_Member], Awaitable[None]]) -> NoReturn:
        """Repeats `work` with one member until that fails, and then with the next."""
        connector = aiohttp.TCPConnector(use_dns_cache=False)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=None), read_bufsize=_MAX_LINE_BYTES // 2
        ) as session:
            members = itertools.cycle([_Member(self._config, session, url) for url in self._config.urls])
            while True:
                member = next(members)
                try:
                    while True:
                        await work(member)
                except _FAILURES as error:
                    self._failed(member, str(error) or "no answer")
                await asyncio.sleep(_RETRY_S * random.uniform(0.5, 1.5))

    def _failed(self, member: _Member, cause: str) -> None:
        if self._failures.get(member.url) != cause:
            log.warning("etcd at %s fails, and serving goes on: %s", member.url, cause)
        self._failures[member.url], self._is_up = cause, False

    def _answered(self, member: _Member) -> None:
        if not self._is_up:
            log.info("etcd at %s answers", member.url)
        self._is_up = True
        self._failures.clear()

    async def _keeps_key(self, member: _Member, key: str) -> bool:
        """Renews the lease, and returns whether it and the key are still there."""
        if not self._lease or int((await member.call("lease/keepalive", ID=self._lease)).get("TTL", 0)) <= 0:
            self._lease = None
            return False
        try:
            listing = await member.call("kv/range", key=key)
        except _RefusedError as error:
            if error.code != _PERMISSION_DENIED:
                raise
            return True  # a user who may only write cannot tell
        return any(pair.get("lease") == self._lease for pair in listing.get("kvs", ()))

    async def register(self, instance: str, find_address: Callable[[], Awaitable[str]]) -> NoReturn:
        """Keeps a worker listed until it is cancelled."""
        key = _encode(self._folder + instance.encode())

        async def hold(member: _Member) -> None:
            try:
                if not await self._keeps_key(member, key):
                    address = await find_address()
                    lease = self._lease or (await member.call("lease/grant", TTL=self._config.ttl_s))["ID"]
                    await member.call("kv/put", key=key, value=_encode(address.encode()), lease=lease)
                    self._lease = lease
                    log.info("registered in etcd as %s", address)
                self._answered(member)
                await asyncio.sleep(self._config.ttl_s / 3)
            except asyncio.CancelledError:
                with suppress(*_FAILURES):  # the lease runs out by itself
                    await asyncio.wait_for(member.call("lease/revoke", ID=self._lease), _LEAVE_S)
                raise

        await self._keep_trying(hold)

    async def follow(self, on_list: Callable[[list[str]], None]) -> NoReturn:
        """Calls back with all the workers' addresses, at least at every change."""
        keys = {"key": _encode(self._folder), "range_end": _encode(self._folder[:-1] + b"0")}  # "0" follows "/"

        async def watch(member: _Member) -> None:
            listing = await member.call("kv/range", **keys)
            values = {pair["key"]: pair.get("value", "") for pair in listing.get("kvs", ())}
            self._answered(member)
            on_list(_addresses(values))
            request = {**keys, "start_revision": int(listing["header"]["revision"]) + 1}
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_S), aclosing(member.stream("watch", create_request=request)) as news:
                    async for changes in news:
                        if changes.get("canceled"):
                            raise _RefusedError(changes.get("cancel_reason", "it cancelled the watch"))
                        values |= {e["kv"]["key"]: e["kv"].get("value", "") for e in changes.get("events", ())}
                        values = {key: value for key, value in values.items() if value}  # a deletion has none
                        on_list(_addresses(values))
                    raise _RefusedError("it ended the watch")

        await self._keep_trying(watch)


def _addresses(values: dict[str, str]) -> list[str]:
    addresses = []
    for value in values.values():
        with suppress(ValueError):  # somebody else's key must not hide the workers
            split_address(address := base64.b64decode(value).decode())
            addresses.append(address)
    return addresses
