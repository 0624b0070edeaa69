"""Reads a request for a text completion."""

from kvrelay_coordinator.api.http import prompts, unsupported
from kvrelay_coordinator.api.http.fields import Body, Int32, Json
from kvrelay_coordinator.api.http.parameters import Call, Parameters


class _Completion(Body):
    logprobs: Int32 | None = None


def call(values: Json) -> Call:
    unsupported.refuse(values, unsupported.IN_COMPLETIONS)
    body, made = _Completion.read(values), Parameters.call(values, prompts.read(values, "prompt"), {})
    if body.logprobs is not None:
        made.request.logprobs = body.logprobs
    return made
