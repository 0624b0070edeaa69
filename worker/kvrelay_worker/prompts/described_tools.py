"""Tools for a template that has none: definitions, calls and results become ordinary messages, in the Hermes form."""

import itertools
import json

from kvrelay_worker.prompts.conversation import Message, Tool

_DEFINITIONS = "These tools are available, one per line:\n"
_HOW_TO_CALL = """

To use one, write the following, and its result will come in the next message:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>"""


def with_tools_described(messages: list[Message], tools: list[Tool], *, how_to_call: bool) -> list[Message]:
    """Adds the definitions to the system message. Without `how_to_call`, the model knows a form of its own."""
    text = _DEFINITIONS + "\n".join(tool.as_line() for tool in tools) + (_HOW_TO_CALL if how_to_call else "")
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """The assistant says its calls, and the user their results."""
    plain: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            # One message for them all, since some templates insist that roles alternate.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain.extend(map(_saying_its_calls, run))
    return plain


def _saying_its_calls(message: Message) -> Message:
    message = dict(message)
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts))}
