"""Turns the body of a completion or a chat into a GenerateRequest, and remembers what the client called each field."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from kvrelay import ChatOptions, _requests
from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Fields, integer, invalid, number, token_ids, typed
from kvrelay_coordinator.api.http.openai import unsupported
from kvrelay_coordinator.core.lifecycle.validation import MAX_CHOICES

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
# The SDK's option for each name of a constraint.
_CONSTRAINTS = {
    "json_schema": "json_schema",
    "guided_json": "json_schema",
    "grammar": "grammar",
    "guided_grammar": "grammar",
    "regex": "regex",
    "guided_regex": "regex",
}
_IN_FUNCTION = re.compile(r"(.*(?:tools|tool_calls)\[\d+\])\.(name|parameters|arguments)")


@dataclass(frozen=True)
class Call:
    request: pb.GenerateRequest
    stream: bool
    include_usage: bool
    # From the names of Relay to those of the client.
    names: Mapping[str, str]


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Errors from further in get the name that the client used."""
    try:
        yield
    except InvalidRequestError as error:
        ours = error.field
        error.field = names.get(ours) or names.get(ours.partition(".")[0]) or _IN_FUNCTION.sub(r"\1.function.\2", ours)
        if error.message.startswith(ours):
            error.message = error.field + error.message.removeprefix(ours)
        raise


def budget_name(body: Fields) -> str:
    return body.first("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


def template_options(body: Fields) -> dict[str, Any]:
    """What every API's chats may have, beyond that API's own fields."""
    return {
        "chat_template_kwargs": body.get("chat_template_kwargs", dict),
        "reasoning_effort": body.get("reasoning_effort", str),
        "reasoning_budget": body.integer(budget_name(body)),
    }


def chat_options(body: Fields) -> ChatOptions:
    continues = body.flag("continue_final_message")
    unsupported.refuse(body, unsupported.IN_CONTINUED_CHATS if continues else unsupported.IN_CHATS)
    body.require("messages", list)
    choice = body.raw("tool_choice")
    options = {
        "messages": body.objects("messages"),
        "tools": body.objects("tools"),
        "tool_choice": choice if isinstance(choice, dict) else body.get("tool_choice", str),
        "parallel_tool_calls": body.get("parallel_tool_calls", bool),
        "continue_final_message": continues,
    }
    return cast(ChatOptions, options | template_options(body))


def chat(body: Fields) -> Call:
    top = body.integer("top_logprobs") or 0
    if not (wanted := body.flag("logprobs")) and top:
        raise invalid("top_logprobs", "needs logprobs to be true")
    names = {"logprobs": "top_logprobs", "reasoning_budget": budget_name(body)}
    return call(body, None, {**chat_options(body), "logprobs": top if wanted else None}, names)


def completion(body: Fields) -> Call:
    unsupported.refuse(body, unsupported.IN_COMPLETIONS)
    return call(body, _prompts(body), {"logprobs": body.integer("logprobs")}, {})


def _prompts(body: Fields) -> _requests.Prompts:
    if isinstance(prompt := body.raw("prompt"), str):
        return prompt
    if prompt is None:
        raise invalid("prompt", "is missing" + ": messages go to /v1/chat/completions" * ("messages" in body))
    if not isinstance(prompt, list):
        raise invalid("prompt", "must be a string, an array of token ids, or an array of either")
    if not prompt or not isinstance(prompt[0], str | list):
        return token_ids(prompt, "prompt")
    if len(prompt) > MAX_CHOICES:
        raise invalid("prompt", f"has more than {MAX_CHOICES} entries")
    return [item if isinstance(item, str) else token_ids(item, "prompt") for item in prompt]


def call(body: Fields, prompt: _requests.Prompts | None, options: dict[str, Any], names: dict[str, str]) -> Call:
    """Adds the fields that all routes share to a route's own `options`, which are the SDK's."""
    names.setdefault("max_tokens", body.first("max_completion_tokens", "max_tokens", "n_predict"))
    names.setdefault("stop", "stop")
    names["keep"] = body.first("keep", "n_keep")
    names["repeat_penalty"] = body.first("repeat_penalty", "repetition_penalty")
    names["n"] = body.first("n", "n_cmpl")
    options |= {name: body.number(name) for name in _NUMBERS}
    options |= {
        "model": body.get("model", str),
        "max_tokens": _unless_unset(body.integer(names["max_tokens"])),
        "seed": _unless_unset(body.integer("seed", 64)),
        "n": body.integer(names["n"]),
        "top_k": body.integer("top_k"),
        "repeat_penalty": body.number(names["repeat_penalty"]),
        "logit_bias": _logit_bias(body),
        "ignore_eos": body.flag("ignore_eos"),
        "stop": _stops(body, names["stop"]),
        "cache_salt": body.get("cache_salt", str),
        "window": body.integer("window"),
        "keep": body.integer(names["keep"]),
    }
    if body.integer("best_of") not in (None, 1, options["n"]):
        raise invalid("best_of", "is not supported: leave it out, or set it to n")
    if constraint := _constraint(body, names.get("json_schema", ""), options.get("json_schema")):
        name, option, value = constraint
        options[option] = value
        names |= dict.fromkeys(("response_format", "json_schema", "grammar", "regex"), name)
    with renaming(names):
        request = _requests.generate(prompt, cast(_requests.GenerateOptions, options))
    stream = body.flag("stream")
    request.progress = body.flag("return_progress") and stream
    return Call(request, stream, body.child("stream_options").flag("include_usage"), names)


def _unless_unset(value: int | None) -> int | None:
    """llama-server's clients say -1 for "no limit" and for "a random seed"."""
    return None if value == -1 else value


def _stops(body: Fields, name: str) -> list[str]:
    stop = body.raw(name)
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    # Chat interfaces send an empty string for a box that was left blank.
    return [item for item in stops if typed(item, str, name)]


def _logit_bias(body: Fields) -> dict[int, float]:
    given, field = body.raw("logit_bias"), "logit_bias"
    pairs = given.items() if isinstance(given, dict) else body.get(field, list) or []
    bias = {}
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise invalid(field, "must map token ids to numbers, or list [id, number] pairs")
        token, value = pair
        if isinstance(token, str):
            # In a pair, llama-server reads a string as text to tokenize, even if it is all digits.
            if not isinstance(given, dict) or not re.fullmatch("[0-9]{1,10}", token):
                raise invalid(field, f"takes token ids, not {token[:40]!r}")
            token = int(token)
        bias[integer(token, field)] = -100.0 if value is False else number(value, field)
    return bias


def _constraint(body: Fields, own_name: str, own_schema: object) -> tuple[str, str, object] | None:
    """The client's name for it, the SDK's, and its value. A route may have found a schema in a field of its own."""
    found: list[tuple[str, str, object]] = [] if own_schema is None else [(own_name, "json_schema", own_schema)]
    if (schema := answer_schema(body, "response_format")) is not None:
        found.append(("response_format", "json_schema", schema))
    for name, option in _CONSTRAINTS.items():
        if (value := body.raw(name)) not in (None, ""):
            kind = dict if option == "json_schema" and not isinstance(value, str) else str
            found.append((name, option, typed(value, kind, name)))
    if len(found) > 1:
        raise invalid(found[1][0], f"cannot go with {found[0][0]}")
    return found[0] if found else None


def answer_schema(owner: Fields, name: str) -> dict[str, Any] | None:
    if name not in owner:
        return None
    form = owner.child(name)
    match form.require("type", str):
        case "text":
            return None
        case "json_object":
            return form.get("schema", dict) or {"type": "object"}
        case "json_schema":
            return (form if "schema" in form else form.child("json_schema")).require("schema", dict)
    raise invalid(f"{form.path}.type", "must be text, json_object or json_schema")
