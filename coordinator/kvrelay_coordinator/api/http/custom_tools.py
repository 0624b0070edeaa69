"""OpenAI's custom tools, which take free text. To the model, one is a function with a single string parameter."""

import json

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Model, json_text

_PARAMETER = "input"


class InputFormat(Model):
    """What a custom tool's text must look like."""

    type: str = "text"
    syntax: str = ""
    definition: str = ""


def as_function(name: str, description: str, form: InputFormat) -> pb.Tool:
    value = {"type": "string", "description": "The tool's whole input, as raw text."}
    grammar = None
    if form.type == "grammar":
        value["description"] += f" It must match this {form.syntax} grammar:\n{form.definition}"
        if form.syntax == "regex":
            value["pattern"] = f"^(?:{form.definition.removeprefix('^')})$"
        else:
            grammar = pb.Constraint(grammar=form.definition)
    schema = {"type": "object", "properties": {_PARAMETER: value}, "required": [_PARAMETER]}
    return pb.Tool(name=name, description=description, parameters_json=json_text(schema), input_format=grammar)


def as_arguments(text: str) -> str:
    return json_text({_PARAMETER: text})


def input_of(arguments: str) -> str:
    """The text in a call's arguments, or nothing if the call is not complete."""
    try:
        return str(json.loads(arguments)[_PARAMETER])
    except (ValueError, KeyError):
        return ""
