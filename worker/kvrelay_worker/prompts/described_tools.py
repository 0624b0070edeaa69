"""Tools for a template that has none: definitions, calls and results become ordinary messages, in the Hermes form."""

import itertools
import json

from kvrelay_common.tool_forms import HERMES
from kvrelay_worker.prompts.conversation import Message, Tool

_INSTRUCTIONS = """\
These tools are available, one per line:
{definitions}

To use one, write the following, and its result will come in the next message:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def describe(messages: list[Message], tools: list[Tool], *, knows_system: bool) -> list[Message]:
    plain: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            # One message for them all, since some templates insist that roles alternate.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain.extend(map(_with_calls_as_text, run))
    if not tools:
        return plain
    definitions = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(definitions=definitions)
    first, *rest = plain
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if knows_system:
        return [{"role": "system", "content": instructions}, *plain]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
    parts = [message["content"], *(f"{HERMES.opener}\n{call}\n{HERMES.closer}" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts))}
