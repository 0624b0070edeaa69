"""The parameters that every generating route shares, and the GenerateRequest that they make."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import (
    Array,
    Body,
    Flag,
    Int32,
    Json,
    JsonText,
    Model,
    ObjectText,
    empty,
    invalid,
    named,
)
from kvrelay_coordinator.api.http.sampling import Sampling
from kvrelay_coordinator.core.lifecycle import validation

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
    return_progress: bool = False
    timings_per_token: bool = False
    # How many alternatives to give in vLLM's `prompt_logprobs`, if that field is wanted.
    prompt_logprobs: int | None = None
    echo: bool = False
    # The names of the tools that take free text.
    custom_tools: Container[str] = ()

    @property
    def choices_per_prompt(self) -> int:
        return validation.choices_per_prompt(self.request)

    @property
    def n_choices(self) -> int:
        return len(self.request.prompts) * self.choices_per_prompt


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


Stops = Annotated[Array[str], BeforeValidator(lambda stop: stop if isinstance(stop, list) else [stop])]


class _Wrapped(Model):
    schema_text: ObjectText | None = named("schema")
    strict: Flag = False


class AnswerFormat(_Wrapped):
    """OpenAI's `response_format`, and its likes in the other APIs."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Wrapped = _Wrapped.model_construct()

    @model_validator(mode="before")
    @classmethod
    def _without_unused(cls, values: Any) -> Any:
        """Drops a schema that does not count, so that it cannot fail the request. That of `json_schema` wins."""
        if not isinstance(values, dict):
            return values
        if values.get("type") == "text":
            return {"type": "text"}
        wrapped = values.get("json_schema")
        if values.get("type") == "json_schema" and isinstance(wrapped, dict) and wrapped.get("schema") is not None:
            return values | {"schema": None}
        return values | {"json_schema": None} if values.get("schema") is not None else values

    def constraints(self, field: str, *, always_strict: bool = False) -> Constraints:
        """As at OpenAI, a `json_schema` format is enforced as far as it can be, unless it says `strict`."""
        if self.type == "text":
            return {}
        if self.type == "json_object":
            schema = '{"type": "object"}' if self.schema_text in (None, "{}") else self.schema_text
            return {field: pb.Constraint(json_schema=schema or "")}
        if not (wrapped := self.json_schema.schema_text or self.schema_text):
            raise invalid(f"{field}.json_schema.schema", "is missing")
        strict = always_strict or self.strict or self.json_schema.strict
        return {field: pb.Constraint(json_schema=wrapped, strict=None if strict else False)}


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
    timings_per_token: Flag = False
    priority: Int32 | None = None
    n_probs: Int32 = 0
    prompt_logprobs: Int32 | None = None
    n_indent: Int32 = 0
    t_max_predict_ms: Int32 = 0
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
        given = cls.read(values)
        names = {
            **cls.names_in(values),
            **Sampling.names_in(values),
            "text_bias": "logit_bias",
            "logprobs": "n_probs",
            **names,
        }
        if given.best_of not in (None, 1, given.n):
            raise invalid("best_of", "is not supported: leave it out, or set it to n")
        request = pb.GenerateRequest(
            model=given.model,
            prompts=prompts,
            sampling=Sampling.message(values),
            # llama-server's clients say -1 for no limit.
            max_tokens=None if given.max_tokens == -1 else given.max_tokens,
            n=given.n,
            # Chat interfaces send an empty string for a box that was left blank.
            stop=filter(None, given.stop),
            cache_salt=given.cache_salt,
            # Running timings learn from it how much of the prompt was cached.
            progress=given.stream and (given.return_progress or given.timings_per_token),
            priority=given.priority,
            logprobs=given.n_probs or None,
            prompt_logprobs=given.prompt_logprobs,
            n_indent=given.n_indent,
            t_max_predict_ms=max(given.t_max_predict_ms, 0),
        )
        if (given.window, given.keep) != (None, None):
            request.window.CopyFrom(pb.Window(size=given.window, keep=given.keep))
        for name, constraint in given.constraints().items():
            if request.HasField("constraint"):
                raise invalid(name, f"cannot go with {names['grammar']}")
            request.constraint.CopyFrom(constraint)
            names |= dict.fromkeys(("response_format", "json_schema", "grammar", "regex"), name)
        return Call(
            request,
            stream=given.stream,
            include_usage=given.stream_options.include_usage,
            names=names,
            return_progress=given.return_progress,
            timings_per_token=given.timings_per_token,
            prompt_logprobs=given.prompt_logprobs,
        )
