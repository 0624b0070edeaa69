"""Rearranges a conversation as agents send it into one that the model's template takes.

Nothing is moved to an earlier place, so that a growing chat keeps its cached prefix.
"""

import hashlib
import itertools

from kvrelay_common.tool_forms import SAMPLE_ID
from kvrelay_worker.prompts.conversation import Message
from kvrelay_worker.prompts.dialect import Dialect

_INSTRUCTING = ("system", "developer")
# Where a template wants the assistant to speak between a tool's result and the user. Some refuse an empty message.
_FILLER = {"role": "assistant", "content": "OK."}


def with_instructions_placed(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Those at the start become one message. Where the template has no place for one, the user says it."""
    opening = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    placed = [_joined(opening)] if opening else []
    if opening and not dialect.knows_system and opening[0]["role"] == "system":
        placed[0]["role"] = "user"
    late_role = "system" if dialect.late_system else "user"
    rest = messages[len(opening) :]
    return placed + [message | {"role": late_role} if message["role"] in _INSTRUCTING else message for message in rest]


def with_calls_fitted(messages: list[Message], dialect: Dialect) -> list[Message]:
    fitted = [dict(message) for message in messages]
    for message in fitted:
        if dialect.short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
        if "tool_calls" not in message:
            continue
        if dialect.short_ids:
            message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
        if dialect.misplaces_text and message["content"]:
            # After the result it would end the turn that the model is to go on with.
            message["reasoning_content"] = _paragraphs([message.get("reasoning_content", ""), message["content"]])
            message["content"] = ""
    return fitted


def alternating(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        role, last = message["role"], runs[-1][-1] if runs else {}
        if role in ("user", "assistant") and role == last.get("role") and "tool_calls" not in last:
            runs[-1].append(message)
            continue
        if role == "user" and (last.get("role") == "tool" or "tool_calls" in last):
            runs.append([_FILLER])
        runs.append([message])
    return [_joined(run) for run in runs]


def _joined(run: list[Message]) -> Message:
    return run[-1] | {"role": run[0]["role"], "content": _paragraphs([message["content"] for message in run])}


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _short_id(given: str) -> str:
    fits = len(given) == len(SAMPLE_ID) and given.isascii() and given.isalnum()
    return given if fits else hashlib.sha256(given.encode()).hexdigest()[: len(SAMPLE_ID)]
