"""The parameters that every generating route shares, and the GenerateRequest that they make."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import (
    Array,
    Body,
    Int32,
    Int64,
    Json,
    JsonText,
    Model,
    ObjectText,
    empty,
    invalid,
    named,
)

_IN_FUNCTION = re.compile(r"(.*(?:tools|tool_calls)\[\d+\])\.(name|parameters|arguments)")

# A constraint, and the field of the body that it came from.
Constraints = dict[str, pb.Constraint]


@dataclass(frozen=True)
class Call:
    """A request for the relay, and what the front must remember to answer it."""

    request: pb.GenerateRequest
    stream: bool
    include_usage: bool
    # From the relay's names for fields to the client's.
    names: Mapping[str, str]


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Gives errors from further in the name that the client used for their field."""
    try:
        yield
    except InvalidRequestError as error:
        ours = error.field
        error.field = names.get(ours) or names.get(ours.partition(".")[0]) or _IN_FUNCTION.sub(r"\1.function.\2", ours)
        if error.message.startswith(ours):
            error.message = error.field + error.message.removeprefix(ours)
        raise


def _bias_pairs(given: Any) -> Any:
    """Takes OpenAI's object, or llama-server's list of pairs, in which false bans a token."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("[0-9]{1,10}", key) else key, value] for key, value in given.items()]
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise ValueError("must map token ids to numbers, or list [id, number] pairs")
    return [(token, -100.0 if value is False else value) for token, value in given]


Stops = Annotated[Array[str], BeforeValidator(lambda stop: stop if isinstance(stop, list) else [stop])]


class _Wrapped(Model):
    schema_text: ObjectText | None = named("schema")


class AnswerFormat(_Wrapped):
    """OpenAI's `response_format`, and its likes in the other APIs."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Wrapped = _Wrapped.model_construct()

    @model_validator(mode="before")
    @classmethod
    def _without_unused(cls, values: Any) -> Any:
        return {"type": "text"} if isinstance(values, dict) and values.get("type") == "text" else values

    def constraints(self, field: str) -> Constraints:
        if self.type == "text":
            return {}
        schema = self.schema_text
        if self.type == "json_object":
            schema = '{"type": "object"}' if schema in (None, "{}") else schema
        elif (schema := schema or self.json_schema.schema_text) is None:
            raise invalid(f"{field}.json_schema.schema", "is missing")
        return {field: pb.Constraint(json_schema=schema)}


class _Sampling(Body):
    """Its fields are those of the Sampling message."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = named("repeat_penalty", "repetition_penalty")
    logit_bias: Annotated[Array[tuple[Int32, float]], BeforeValidator(_bias_pairs)] = empty()
    ignore_eos: bool = False

    def message(self) -> pb.Sampling:
        fields: Json = dict(self) | {"seed": _unless_unset(self.seed), "logit_bias": dict(self.logit_bias)}
        return pb.Sampling(**fields)


class _StreamOptions(Model):
    include_usage: bool = False


class Parameters(Body):
    """What a request may say beside its prompt. An API that has other names for some overrides those."""

    model: str = ""
    max_tokens: Int32 | None = named("max_completion_tokens", "max_tokens", "n_predict")
    n: Int32 | None = named("n", "n_cmpl")
    best_of: Int32 | None = None
    stop: Stops = empty()
    cache_salt: str = ""
    window: Int32 | None = None
    keep: Int32 | None = named("keep", "n_keep")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions.model_construct()
    return_progress: bool = False
    response_format: AnswerFormat | None = None
    json_schema: JsonText = ""
    guided_json: JsonText = ""
    grammar: str = ""
    guided_grammar: str = ""
    regex: str = ""
    guided_regex: str = ""

    def constraints(self) -> Constraints:
        """All that the body has, though only one is allowed."""
        found = self.response_format.constraints("response_format") if self.response_format else {}
        for kind, alias in (("json_schema", "guided_json"), ("grammar", "guided_grammar"), ("regex", "guided_regex")):
            found |= {name: pb.Constraint(**{kind: text}) for name in (kind, alias) if (text := getattr(self, name))}
        return found

    @classmethod
    def call(cls, values: Json, prompts: Sequence[pb.Prompt], names: Mapping[str, str]) -> Call:
        """Reads the parameters in a body, whose prompts the route has read already. `names` are the prompts' fields."""
        given, names = cls.read(values), {**cls.names_in(values), **_Sampling.names_in(values), **names}
        if given.best_of not in (None, 1, given.n):
            raise invalid("best_of", "is not supported: leave it out, or set it to n")
        request = pb.GenerateRequest(
            model=given.model,
            prompts=prompts,
            sampling=_Sampling.read(values).message(),
            max_tokens=_unless_unset(given.max_tokens),
            n=given.n,
            # Chat interfaces send an empty string for a box that was left blank.
            stop=filter(None, given.stop),
            cache_salt=given.cache_salt,
            progress=given.return_progress and given.stream,
        )
        if (given.window, given.keep) != (None, None):
            request.window.CopyFrom(pb.Window(size=given.window, keep=given.keep))
        for name, constraint in given.constraints().items():
            if request.HasField("constraint"):
                raise invalid(name, f"cannot go with {names['grammar']}")
            request.constraint.CopyFrom(constraint)
            names |= dict.fromkeys(("response_format", "json_schema", "grammar", "regex"), name)
        return Call(request, given.stream, given.stream_options.include_usage, names)


def _unless_unset(value: int | None) -> int | None:
    """llama-server's clients say -1 for "no limit" and for "a random seed"."""
    return None if value == -1 else value
