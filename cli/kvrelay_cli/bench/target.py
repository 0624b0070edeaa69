"""The one client that measures every server, through the OpenAI API."""

import json
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from kvrelay._credentials import Credentials
from kvrelay_cli.bench.samples import Sample


class BenchError(Exception):
    """A server failed, so there is no figure to give."""


class Target:
    """One server, or several behind a least-loaded choice."""

    def __init__(self, name: str, urls: Sequence[str]) -> None:
        self.name = name
        self._in_flight = {url.rstrip("/").removesuffix("/v1"): 0 for url in urls}
        self._model: str | None = None
        self._tls: dict[str, Any] = {}

    def trust(self, credentials: Credentials) -> None:
        """For its https URLs."""
        if credentials.context and all(url.startswith("https://") for url in self._in_flight):
            self._tls = {"ssl": credentials.context, "server_hostname": credentials.name}

    async def ask(self, session: aiohttp.ClientSession, max_tokens: int, **content: Any) -> Sample:
        """`content` is a `prompt` or `messages`."""
        url = min(self._in_flight, key=lambda url: self._in_flight[url])
        self._in_flight[url] += 1
        try:
            if self._model is None:
                async with session.get(f"{url}/v1/models", raise_for_status=True, **self._tls) as response:
                    self._model = (await response.json())["data"][0]["id"]
            body = {"model": self._model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **content}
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
        sample.arrivals_s = sample.arrivals_s or [time.perf_counter()]
        sample.tokens = sample.tokens or len(sample.arrivals_s)
        return sample
