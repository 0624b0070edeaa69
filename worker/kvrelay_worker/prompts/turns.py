"""Steps that rearrange a conversation as agents send it into one that the model's template takes.

Each changes only the places that need it, so that a growing chat keeps its cached prefix.
"""

import functools
import hashlib
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from kvrelay_worker.prompts.conversation import Message
from kvrelay_worker.prompts.dialect import SHORT_ID, Dialect

_INSTRUCTING = ("system", "developer")
# For where a template wants a turn that the chat lacks. Some refuse an empty message.
_ASSISTANT_FILLER = {"role": "assistant", "content": "OK."}
_USER_FILLER = {"role": "user", "content": "Go ahead."}
_NO_RESULT = "No result was returned."
# What results at the very start of a chat are taken to follow.
_NO_MESSAGE = {"role": "assistant", "content": ""}


def with_instructions_placed(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Joins the instructions at the start into one. Where the template has no place for one, the user says it."""
    opening = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    placed = [_joined(opening)] if opening else []
    if opening and not (opening[0]["role"] == "developer" and dialect.knows_developer):
        placed[0]["role"] = "system" if dialect.knows_system else "user"
    late_role = "system" if dialect.late_system else "user"
    rest = messages[len(opening) :]
    return placed + [message | {"role": late_role} if message["role"] in _INSTRUCTING else message for message in rest]


def tidied(messages: list[Message]) -> list[Message]:
    """The user speaks first, every call is followed by its result, and no reply is empty."""
    tidy: list[Message] = []
    for message, results in _exchanges(messages):
        if message["role"] != "assistant" or "tool_calls" in message or message["content"].strip():
            tidy.append(message)
        answered, strays = _matched(message.get("tool_calls", []), results)
        if answered:
            tidy[-1] = message | {"tool_calls": [call for call, _ in answered]}
        tidy += (result for _, result in answered)
        tidy += ({"role": "user", "content": f"Result of a tool:\n{stray['content']}"} for stray in strays)
    start = 1 if tidy and tidy[0]["role"] in _INSTRUCTING else 0
    if start == len(tidy) or tidy[start]["role"] != "user":
        tidy.insert(start, _USER_FILLER)
    return tidy


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Makes each of a message's calls a message of its own, followed by its result."""
    single: list[Message] = []
    for message, results in _exchanges(messages):
        if len(message.get("tool_calls", ())) < 2:
            single += results if message is _NO_MESSAGE else [message, *results]
            continue
        answered, strays = _matched(message["tool_calls"], results)
        for index, (call, result) in enumerate(answered):
            base = {"role": "assistant", "content": ""} if index else message
            single += [base | {"tool_calls": [call]}, result]
        single += strays
    return single


def with_remark_apart(message: Message) -> list[Message]:
    """What the assistant said with its calls becomes a message before them."""
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def with_remark_as_thought(message: Message) -> Message:
    """What the assistant said with its calls becomes the end of its reasoning."""
    thought = _paragraphs([message.get("reasoning_content", ""), message["content"]])
    return message | {"content": "", "reasoning_content": thought}


def with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]}
    return message


def alternating(messages: list[Message], *, joins_remarks: bool) -> list[Message]:
    """User and assistant take turns: neighbours of one role are joined, and fillers say what is missing.

    Only with `joins_remarks` may a reply be joined to the calls that follow it.
    """
    runs: list[list[Message]] = []
    for message in messages:
        role, last = message["role"], runs[-1][-1] if runs else {}
        repeats = role in ("user", "assistant") and role == last.get("role") and "tool_calls" not in last
        if repeats and (joins_remarks or "tool_calls" not in message):
            runs[-1].append(message)
            continue
        if role == "user" and (last.get("role") == "tool" or "tool_calls" in last):
            runs.append([_ASSISTANT_FILLER])
        elif repeats:
            runs.append([_USER_FILLER])
        runs.append([message])
    return [_joined(run) for run in runs]


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message that is no result, with the results that follow it."""
    current: Message = _NO_MESSAGE
    results: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(message)
            continue
        if results or current is not _NO_MESSAGE:
            yield current, results
        current, results = message, []
    yield current, results


def _matched(
    calls: list[dict[str, Any]], results: list[Message]
) -> tuple[list[tuple[dict[str, Any], Message]], list[Message]]:
    """Each call with its result, found by its id or else by its place, or made up; and the results that are left."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, result in enumerate(results):
        places[result.get("tool_call_id", "")].append(place)
    found = [places[call["id"]].popleft() if places[call["id"]] else None for call in calls]
    unclaimed = deque(sorted(itertools.chain.from_iterable(places.values())))
    answered = []
    for index, (call, by_id) in enumerate(zip(calls, found, strict=True)):
        if by_id is not None:
            result = results[by_id]
        else:
            result = results[unclaimed.popleft()] if unclaimed else {"role": "tool", "content": _NO_RESULT}
        call_id = call["id"] or f"call_{index}"
        answered.append((call | {"id": call_id}, result | {"tool_call_id": call_id, "name": call["function"]["name"]}))
    return answered, [results[place] for place in unclaimed]


def _joined(run: list[Message]) -> Message:
    merged: Message = functools.reduce(operator.or_, run)
    return merged | {"role": run[0]["role"], "content": _paragraphs([message["content"] for message in run])}


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _short_id(given: str) -> str:
    fits = len(given) == len(SHORT_ID) and given.isascii() and given.isalnum()
    return given if fits else hashlib.sha256(given.encode()).hexdigest()[: len(SHORT_ID)]
