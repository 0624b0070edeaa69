"""kvrelay chat"""

import importlib
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import click

from kvrelay import Client, Completion, ContextLengthError, KvrelayError
from kvrelay_cli import display, options
from kvrelay_cli.options import security
from kvrelay_cli.prompt import standard_input

_HELP = """\
/clear        forget the conversation
/undo         forget the last question and its answer
/retry        answer the last question again
/system TEXT  set the system message, or remove it
/trace        show how the last answer was served
/exit         leave, as Ctrl-D does
A line that ends in \\ goes on in the next. Start with // to send a /. Ctrl-C stops an answer."""


def _note(text: str) -> None:
    click.echo(display.printable(text), err=True)


class _Chat:
    """A conversation, and the commands that change it."""

    def __init__(self, client: Client, system: str | None, settings: dict[str, Any]) -> None:
        self._client, self._system, self._settings = client, system, settings
        # Questions and answers in turn, always in pairs: many templates refuse anything else.
        self._turns: list[dict[str, Any]] = []
        self._last: Completion | None = None

    def take(self, line: str) -> bool:
        """Obeys a command, or asks a question. Returns False if the chat should end."""
        if line.startswith("/") and not line.startswith("//"):
            name, *rest = line.split(maxsplit=1)
            return self._obey(name, "".join(rest))
        if line.strip():
            self._ask(self._turns, line.removeprefix("/"))
        return True

    def _obey(self, name: str, argument: str) -> bool:
        match name:
            case "/exit" | "/quit":
                return False
            case "/clear":
                self._turns = []
            case "/system":
                self._system = argument
            case "/undo" if self._turns:
                del self._turns[-2:]
            case "/retry" if self._turns:
                self._ask(self._turns[:-2], self._turns[-2]["content"])
            case "/trace" if self._last:
                _note(display.trace_report(self._last.trace, len(self._last.tokens)))
            case "/undo" | "/retry" | "/trace":
                _note("there is no answer yet")
            case "/help" | "/?":
                _note(_HELP)
            case _:
                raise click.ClickException(f"{name} is not a command: see /help, or start with // to send a /")
        return True

    def _ask(self, earlier: list[dict[str, Any]], question: str) -> None:
        """Streams the answer. A question that fails, or is stopped, leaves the conversation as it was."""
        turns = [*earlier, {"role": "user", "content": question}]
        system = [{"role": "system", "content": self._system}] if self._system else []
        bar = display.ProgressBar()
        try:
            with self._client.stream(messages=[*system, *turns], on_progress=bar, **self._settings) as stream:
                display.show_answer(stream, bar)
                self._last = stream.result()
        except ContextLengthError as error:
            advice = "Make room with /undo or /clear" if earlier else "Send a shorter message"
            raise click.ClickException(f"the conversation is too long: {error}. {advice}.") from None
        self._turns = [*turns, self._last.choices[0].message]
        if self._last.finish_reason == "length":
            limited = len(self._last.tokens) == self._settings["max_tokens"]
            _note("[cut off by --max-tokens]" if limited else "[the context is full: make room with /undo or /clear]")


def _read(next_line: Callable[[str], str]) -> str:
    """One turn, which may have several lines. `next_line` acts as `input` does, and so ends with an EOFError."""
    # The prompt goes to standard output, which may be a file that should hold only answers.
    first, further = ("> ", ". ") if sys.stdout.isatty() else ("", "")
    lines = [next_line(first)]
    with suppress(EOFError):
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], next_line(further)]
    return "\n".join(lines)


def _converse(chat: _Chat) -> None:
    """Takes the turns from a terminal, where neither an error nor Ctrl-C ends the chat."""
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and a history
    _note("Type /help for the commands, and Ctrl-D to leave.")
    while True:
        line = None
        try:
            if not chat.take(line := _read(input)):
                return
        except KeyboardInterrupt:
            _note("\n[Ctrl-D leaves]" if line is None else "\n[stopped: this turn is left out of the conversation]")
        except (KvrelayError, click.ClickException) as error:
            _note(f"Error: {error.message}")
        except EOFError:
            _note("")
            return


def _piped_lines() -> Iterator[str]:
    newlines, unfinished = io.IncrementalNewlineDecoder(None, translate=True), ""
    for text in standard_input():
        *lines, unfinished = (unfinished + newlines.decode(text)).split("\n")
        yield from lines
    if unfinished:
        yield unfinished


def _follow_script(chat: _Chat) -> None:
    """Takes the turns from a pipe. An error ends the chat, since the later lines count on the earlier ones."""
    lines = _piped_lines()

    def next_line(_prompt: str) -> str:
        if (line := next(lines, None)) is None:
            raise EOFError
        return line

    with suppress(EOFError):
        while chat.take(_read(next_line)):
            pass


@options.command("chat")
@security.connected
@options.sampling
def command(client: Client, system: str | None, **settings: Any) -> None:
    """Talk to the model. Each line of piped input is one turn.

    \b
    Example:
      kvrelay chat --system "Answer in French."
    """
    client.models()  # fail before anyone has typed a question
    (_converse if sys.stdin.isatty() else _follow_script)(_Chat(client, system, settings))
