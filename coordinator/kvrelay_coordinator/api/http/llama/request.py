"""Reads a request to llama-server's /completion or /infill."""

from dataclasses import dataclass

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import prompts, unsupported
from kvrelay_coordinator.api.http.fields import Body, Int32, Json, Model, Objects, empty, invalid, named
from kvrelay_coordinator.api.http.parameters import Call, Parameters


class _Parameters(Parameters):
    max_tokens: Int32 | None = named("n_predict", "max_completion_tokens", "max_tokens")


class _Wishes(Body):
    return_tokens: bool = False
    response_fields: Objects[str] = empty()


class _Chunk(Model):
    filename: str = ""
    text: str


class _Infill(Body):
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    input_extra: Objects[_Chunk] = empty()


@dataclass(frozen=True)
class NativeCall:
    """A call, and what its client wants in the answer."""

    call: Call
    return_tokens: bool
    # Paths such as "timings/prompt_n". If there are any, the answer has only those.
    response_fields: list[str]


def _call(values: Json, given: list[pb.Prompt]) -> NativeCall:
    unsupported.refuse(values, unsupported.IN_NATIVE_COMPLETIONS)
    made = _Parameters.call(values, given, {})
    if made.request.sampling.ignore_eos and made.request.HasField("constraint"):
        raise invalid(
            "ignore_eos", f"cannot go with {made.names['grammar']}, which ends the answer when it is complete"
        )
    return NativeCall(made, **dict(_Wishes.read(values)))


def completion(values: Json) -> NativeCall:
    return _call(values, prompts.read(values, "prompt"))


def infill(values: Json) -> NativeCall:
    body = _Infill.read(values)
    files = [pb.InfillFile(name=chunk.filename, text=chunk.text) for chunk in body.input_extra]
    asked = pb.Infill(prefix=body.input_prefix, suffix=body.input_suffix, middle=body.prompt, files=files)
    return _call(values, [pb.Prompt(infill=asked)])
