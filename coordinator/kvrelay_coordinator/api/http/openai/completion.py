"""Reads a request for a text completion."""

import dataclasses

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import prompts, unsupported
from kvrelay_coordinator.api.http.fields import Body, Int32, Json, invalid
from kvrelay_coordinator.api.http.parameters import Call, Parameters


class _Completion(Body):
    logprobs: Int32 | None = None
    echo: bool = False
    suffix: str = ""


def call(values: Json) -> Call:
    unsupported.refuse(values, unsupported.IN_COMPLETIONS)
    body, given = _Completion.read(values), prompts.read(values, "prompt")
    if body.suffix:
        if body.echo or not all(prompt.HasField("text") for prompt in given):
            raise invalid("suffix", "needs a prompt of text, and cannot go with echo")
        given = [pb.Prompt(infill=pb.Infill(prefix=prompt.text, suffix=body.suffix)) for prompt in given]
    made = Parameters.call(values, given, {} if body.logprobs is None else {"logprobs": "logprobs"})
    request = made.request
    if body.logprobs is not None:
        request.logprobs = body.logprobs
    if body.echo and request.HasField("logprobs"):
        request.prompt_logprobs = max(request.logprobs, request.prompt_logprobs)
    return dataclasses.replace(made, echo=body.echo)
