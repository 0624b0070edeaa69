"""The chat formats that llama.cpp has built in, which go by names such as `chatml` and `llama3`."""

import ctypes
import functools
import secrets
from collections.abc import Mapping
from typing import Any

import llama_cpp

from kvrelay_worker.prompts.sandbox import TemplateError

# Stands for a NUL, at which llama.cpp would take a message to end.
_NUL = secrets.token_hex(16)


@functools.cache
def builtin_names() -> tuple[str, ...]:
    names = (ctypes.c_char_p * llama_cpp.llama_chat_builtin_templates(None, 0))()  # type: ignore[arg-type]
    llama_cpp.llama_chat_builtin_templates(names, len(names))  # type: ignore[arg-type]
    return tuple(name.decode() for name in names)


class Builtin:
    """Has llama.cpp render a chat, in place of a Jinja program. It reads only each message's role and text."""

    def __init__(self, name: str) -> None:
        self._name = name.encode()
        self.inputs: set[str] = set()

    def run(self, variables: Mapping[str, Any]) -> str:
        given = variables["messages"]
        if not all(isinstance(message["content"], str) for message in given):
            raise TemplateError("a message's content must be text")
        messages = (llama_cpp.llama_chat_message * len(given))(
            *((message["role"].encode(), message["content"].replace("\0", _NUL).encode()) for message in given)
        )
        apply = functools.partial(
            llama_cpp.llama_chat_apply_template, self._name, messages, len(given), variables["add_generation_prompt"]
        )
        buffer = ctypes.create_string_buffer(apply(None, 0) + 1)
        length = apply(buffer, len(buffer))
        return buffer.raw[:length].decode().replace(_NUL, "\0")
