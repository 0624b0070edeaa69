"""The one client that measures every server, through the OpenAI API."""

import json
import time
from collections.abc import Hashable, Sequence
from typing import Any

import aiohttp
import click

from kvrelay._credentials import Credentials
from kvrelay_cli.bench.samples import Sample


class BenchError(click.ClickException):
    """A server failed or an input is unusable, so there is no figure to give."""


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    """A session for any number of streams, of any length."""
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        # Some servers close an idle connection just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
    )


class Target:
    """One server, or several behind a balancer that takes the least loaded.

    A `sticky` balancer does so only for a conversation's first request, and sends the rest after it.
    """

    def __init__(self, name: str, urls: Sequence[str], *, sticky: bool = False) -> None:
        self.name, self._sticky = name, sticky
        self._in_flight = {url.rstrip("/").removesuffix("/v1"): 0 for url in urls}
        self._homes: dict[Hashable, str] = {}
        self._model: str | None = None
        self._tls: dict[str, Any] = {}

    def choose(self, conversation: Hashable | None) -> str:
        """The URL that a request goes to."""
        least_loaded = min(self._in_flight, key=lambda url: self._in_flight[url])
        if not self._sticky or conversation is None:
            return least_loaded
        return self._homes.setdefault(conversation, least_loaded)

    def trust(self, credentials: Credentials) -> None:
        """Takes the authority and the certificate to use for its https URLs."""
        if credentials.context and all(url.startswith("https://") for url in self._in_flight):
            self._tls = {"ssl": credentials.context, "server_hostname": credentials.name}

    async def ask(
        self, session: aiohttp.ClientSession, max_tokens: int, conversation: Hashable | None = None, **content: Any
    ) -> Sample:
        """Streams a greedy answer. `content` holds a `prompt` or `messages`, and other fields; None leaves one out."""
        url = self.choose(conversation)
        self._in_flight[url] += 1
        try:
            if self._model is None:
                async with session.get(f"{url}/v1/models", raise_for_status=True, **self._tls) as response:
                    self._model = (await response.json())["data"][0]["id"]
            body = {"model": self._model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **content}
            body = {name: value for name, value in body.items() if value is not None}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            return await self._stream(session, f"{url}/v1/{'chat/' if 'messages' in content else ''}completions", body)
        except aiohttp.ClientResponseError as error:  # its repr has the request's headers, and so the key
            raise BenchError(f"{self.name} at {url} answered {error.status}: {error.message}") from None
        except aiohttp.ClientConnectorError as error:
            raise BenchError(f"{self.name} at {url}: {error}") from None
        except (aiohttp.ClientError, ValueError, LookupError) as error:
            raise BenchError(f"{self.name} at {url}: {error!r}") from None
        finally:
            self._in_flight[url] -= 1

    async def _stream(self, session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Sample:
        sample = Sample(time.perf_counter())
        async with session.post(url, json=body, **self._tls) as response:
            if response.status != 200:
                raise BenchError(f"{self.name} answered {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now_s, chunk = time.perf_counter(), json.loads(line[5:])
                if "error" in chunk:
                    raise BenchError(f"{self.name} failed in mid-stream: {chunk['error']}")
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if text := choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                        sample.arrivals_s.append(now_s)
                        sample.text += text
                if usage := chunk.get("usage"):
                    sample.tokens, sample.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]
                    sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                if (produced_ms := chunk.get("kvrelay", {}).get("max_produced_gap_ms")) is not None:
                    sample.produced_gap_s = produced_ms / 1000
        sample.arrivals_s = sample.arrivals_s or [time.perf_counter()]
        sample.tokens = sample.tokens or len(sample.arrivals_s)
        return sample
