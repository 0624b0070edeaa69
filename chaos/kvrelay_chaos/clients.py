"""Sends the workload through the SDK, and writes down all that comes back."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Unpack

from kvrelay import AsyncClient, CredentialOptions, Delta
from kvrelay.errors import KvrelayError
from kvrelay_chaos.history import Answer, History, Request
from kvrelay_chaos.workload import Ask, Workload
from kvrelay_common.faults import Reason

_NOTED_SILENCE_S = 0.03
# So that a cluster that refuses everything does not fill the disk with refusals.
_AFTER_ERROR_S = 0.2


def _take(answer: Answer, delta: Delta) -> None:
    answer.tokens += delta.tokens
    answer.logprobs += [[(one.token, one.logprob) for one in (entry.chosen, *entry.top)] for entry in delta.logprobs]
    answer.text += delta.text
    answer.reasoning += delta.reasoning
    answer.finish_reason = delta.finish_reason
    for part in delta.tool_calls:
        if part.index == len(answer.tool_calls):
            answer.tool_calls.append([part.id, part.name, ""])
        answer.tool_calls[part.index][2] += part.arguments
    if trace := delta.trace:
        answer.route, answer.cached_tokens = trace.route, trace.cached_tokens
        answer.drafted, answer.accepted, answer.moves = trace.drafted, trace.accepted, trace.moves
        answer.fallbacks = [fallback.reason for fallback in trace.fallbacks]
        lost = [one.worker for one in trace.fallbacks if one.reason in (Reason.DECODE_LOST, Reason.DRAINING)]
        answer.decode_workers = [*lost, trace.decode_worker]


async def send(sdk: AsyncClient, history: History, ask: Ask, name: str, client: int) -> Request:
    """Sends one request and records it; as hung, if this is cancelled."""
    request = Request(name, ask.kind, client, ask.options, history.now_s())
    request.answers = [Answer() for _ in range(ask.options.get("n", 1))]
    heard_s: dict[int, float] = {}
    stream = sdk.stream(**ask.options)
    try:
        async for delta in stream:
            answer, now_s = request.answers[delta.choice], history.now_s()
            _take(answer, delta)
            if answer.first_token_s is None:
                answer.first_token_s = now_s
                history.begun[ask.options.get("model")] += 1
            if now_s - heard_s.get(delta.choice, now_s) >= _NOTED_SILENCE_S:
                answer.silences.append((heard_s[delta.choice], now_s))
            heard_s[delta.choice] = now_s
            due = ask.mischief_after is not None and len(answer.tokens) > ask.mischief_after
            if due and not request.mischief and not answer.finish_reason:
                request.mischief = "stall" if ask.stall_s else "cancel"
                await asyncio.sleep(ask.stall_s)
                heard_s.clear()  # that silence was the client's own
                if ask.cancels:
                    request.outcome = "cancelled"
                    break
        else:
            request.outcome = "answered"
    except KvrelayError as error:
        request.outcome, request.error_code, request.error = "error", error.code, error.message
    finally:
        stream.cancel()
        if started := stream.started:
            request.request_id, request.weights = started.request_id, started.weights
            request.prompt_tokens = started.prompt_tokens[0]
        request.end_s = history.now_s()
        history.add(request)
    return request


async def converse(
    client: int,
    addresses: Sequence[str],
    workload: Workload,
    history: History,
    stop: asyncio.Event,
    **credentials: Unpack[CredentialOptions],
) -> None:
    """One client: a conversation at a time, until `stop`."""
    for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        # An SDK client stays with the coordinator that answered last, so after one kill the other would stay idle.
        first = (client + number) % len(addresses)
        async with AsyncClient([*addresses[first:], *addresses[:first]], connect_timeout=15, **credentials) as sdk:
            ask = workload.ask(client, number)
            for turn in itertools.count():
                request = await send(sdk, history, ask, f"{client}.{number}.{turn}", client)
                if not ask.follow_ups or request.outcome != "answered" or stop.is_set():
                    break
                ask = workload.follow_up(ask, request.answers[0].text)
        if request.outcome == "error":
            await asyncio.sleep(_AFTER_ERROR_S)
