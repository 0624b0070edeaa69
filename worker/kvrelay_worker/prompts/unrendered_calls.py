"""Calls for templates that list tools and render results, but leave it to the client to write calls into the text."""

import json
from collections.abc import Callable
from typing import Any

_Writer = Callable[[list[dict[str, Any]]], str]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _lfm2(functions: list[dict[str, Any]]) -> str:
    def written(value: Any) -> str:
        return repr(value) if value is None or isinstance(value, bool) else _json(value)

    def call(function: dict[str, Any]) -> str:
        return f"{function['name']}({', '.join(f'{key}={written(v)}' for key, v in function['arguments'].items())})"

    return f"<|tool_call_start|>[{', '.join(map(call, functions))}]<|tool_call_end|>"


def _granite(functions: list[dict[str, Any]]) -> str:
    return "<|tool_call|>" + _json([{"name": call["name"], "arguments": call["arguments"]} for call in functions])


# By a text that is in the template's source.
_WRITERS: dict[str, _Writer] = {"List of tools: ": _lfm2, "respond only with <|tool_call|>": _granite}


def with_calls_written(source: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages with their calls at the end of their text, if `source` is such a template, and else unchanged."""
    write = None if "tool_calls" in source else next((w for text, w in _WRITERS.items() if text in source), None)
    if write is None:
        return messages
    return [
        message | {"content": message["content"] + write([call["function"] for call in message["tool_calls"]])}
        if message.get("tool_calls")
        else message
        for message in messages
    ]
