"""The chat formats that llama.cpp has built in, which go by names such as `chatml` and `llama3`."""

import ctypes
import functools
import secrets
from collections.abc import Sequence

import llama_cpp

# Stands for a NUL, at which llama.cpp would take a message to end.
_NUL = secrets.token_hex(16)


@functools.cache
def names() -> tuple[str, ...]:
    found = (ctypes.c_char_p * llama_cpp.llama_chat_builtin_templates(None, 0))()
    llama_cpp.llama_chat_builtin_templates(found, len(found))
    return tuple(name.decode() for name in found)


def render(name: str, turns: Sequence[tuple[str, str]], *, opens_answer: bool) -> str:
    """The text of a chat, whose `turns` are pairs of a role and what it said."""
    messages = (llama_cpp.llama_chat_message * len(turns))(
        *((role.encode(), text.replace("\0", _NUL).encode()) for role, text in turns)
    )
    apply = functools.partial(llama_cpp.llama_chat_apply_template, name.encode(), messages, len(turns), opens_answer)
    buffer = ctypes.create_string_buffer(apply(None, 0) + 1)
    length = apply(buffer, len(buffer))
    return buffer.raw[:length].decode().replace(_NUL, "\0")
