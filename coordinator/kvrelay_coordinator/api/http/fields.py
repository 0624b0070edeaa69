"""What every request model builds on. A bad value is an error that names its field; null is the same as no value."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from kvrelay.errors import InvalidRequestError
from kvrelay_common.limits import MAX_MESSAGE_BYTES

T = TypeVar("T")
Json = dict[str, Any]

MAX_OBJECTS = 16_384

KINDS = {
    "bool": "a boolean",
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "string": "a string",
    "list": "an array",
    "dict": "an object",
    "model": "an object",
    "NoneType": "null",
}


def _whole(value: object) -> object:
    """Some languages have only floats, and write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _object_text(value: object) -> str:
    if not isinstance(value, dict):
        raise ValueError(f"must be an object, not {KINDS[type(value).__name__]}")
    return json_text(value)


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31), BeforeValidator(_whole)]
Int64 = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63), BeforeValidator(_whole)]
# An object as JSON text, and the same for a value that the client may have turned into text itself.
ObjectText = Annotated[str, BeforeValidator(_object_text)]
JsonText = Annotated[str, BeforeValidator(json_text)]
# A wish that any value but true leaves off. Other servers ignore these fields, so clients send all sorts.
Flag = Annotated[bool, BeforeValidator(lambda value: value is True)]
# Without `fail_fast`, a million bad entries would make a million errors.
Array = Annotated[list[T], Field(fail_fast=True)]
Objects = Annotated[Array[T], Field(max_length=MAX_OBJECTS)]
# A list of typed blocks, or a string, which is one block of text.
Content = Annotated[Objects[T], BeforeValidator(_as_blocks)]


def named(*names: str, default: Any = None) -> Any:
    """A field that has several names. The first that is given counts."""
    return Field(default, validation_alias=AliasChoices(*names))


def empty() -> Any:
    """The default of an array."""
    return Field(default_factory=list)


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} {problem}", field=field)


def not_supported(field: str, value: str, advice: str = "") -> InvalidRequestError:
    return invalid(field, f"{value[:40]!r} is not supported" + (f": {advice}" if advice else ""))


def placed(field: str, items: Sequence[T]) -> Iterator[tuple[str, T]]:
    """Gives each entry of an array with its place in the body."""
    return ((f"{field}[{index}]", item) for index, item in enumerate(items))


class Model(BaseModel):
    """A JSON object in a request. Unknown fields are ignored."""

    # A limit on length makes pydantic read each string, and so refuse one that protobuf could not hold.
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, str_max_length=MAX_MESSAGE_BYTES)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class Typed(Model):
    """An object that is read by the subclass whose `kinds` have its type. The class itself takes all other types."""

    kinds: ClassVar[tuple[str | None, ...]] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _as_subclass(cls, values: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        for subclass in cls.__subclasses__():
            if isinstance(values, dict) and values.get("type") in subclass.kinds:
                return subclass.model_validate(values)
        return read(values)


class Body(Model):
    """Some of the fields at the top of a request's body."""

    # Matches the fields that take the blame for an error anywhere inside them.
    blamed_whole: ClassVar[str] = "stop|stop_sequences|logit_bias|prompt|tokens|include"

    @classmethod
    def read(cls, values: Json) -> Self:
        """Raises InvalidRequestError for the first bad field."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors(include_url=False)[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:200]}" for step in details["loc"])[1:]
        blamed = re.match(rf"({cls.blamed_whole})(?!\w)", path)
        raise InvalidRequestError(f"{path} {_problem(details)}", field=blamed[0] if blamed else path)

    @classmethod
    def names_in(cls, values: Json) -> dict[str, str]:
        """For each field that has several names, the one that the client used, or else the first."""
        names = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                choices = list(map(str, field.validation_alias.choices))
                names[name] = next((choice for choice in choices if values.get(choice) is not None), choices[0])
        return names


def _problem(details: ErrorDetails) -> str:
    """Words pydantic's finding for someone who wrote JSON, not Python."""
    match details["type"]:
        case "missing":
            return "is missing"
        case "string_unicode":
            return "is not UTF-8 text: it has half of a surrogate pair"
        case "too_long":
            return f"has more than {details['ctx']['max_length']} entries"
        case "value_error":
            return str(details["ctx"]["error"])
        case kind if wanted := KINDS.get(kind.removesuffix("_type")):
            return f"must be {wanted}, not {KINDS[type(details['input']).__name__]}"
    return details["msg"].replace("Input should", "must")
