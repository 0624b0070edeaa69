"""The prompt that `demo` and `verify` use: several pages of a made-up handbook, and a question about it."""

from importlib import resources

QUESTION = "According to the handbook, what should the keeper do when fog rolls in?"


def sample_messages() -> list[dict[str, str]]:
    """The chat, which has one message."""
    handbook = resources.files("kvrelay_cli").joinpath("handbook.txt").read_text(encoding="utf-8")
    return [{"role": "user", "content": f"{handbook}\n{QUESTION}"}]
