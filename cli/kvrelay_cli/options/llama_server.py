"""Lets `kvrelay up` take a command line that was written for llama-server.

Most of its flags are ours under the same name. Here the others are renamed, dropped or refused: docs/flags.md has the
table, and a test holds the two together.
"""

import difflib
import functools
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from kvrelay_cli.options.base import Command, together, under
from kvrelay_common.network import join_address, split_address
from kvrelay_common.settings import Parsed

DEFAULT_HTTP = "127.0.0.1:8080"
_FLAG = re.compile(r"--?[a-zA-Z]")
_TABLE = 'the table "From llama-server" in docs/flags.md'


def _by_name(groups: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in groups.items() for name in names.split()}


# What our command line says in their place. One with {} takes a value.
TRANSLATED: dict[str, str] = _by_name(
    {
        "--predict": "--n-predict={}",
        "-cram": "--cache-ram={}",
        "-ctxcp --ctx-checkpoints --swa-checkpoints": "--checkpoints={}",
        "-cms --checkpoint-min-step": "--checkpoint-every={}",
        "--slot-save-path": "--cache-dir={}",
        "-mm": "--mmproj={}",
        "--no-mmproj --no-mmproj-auto": "--mmproj=none",
        "-rea": "--reasoning={}",
        "--chat-template-file": "--chat-template={}",
        "--ssl-cert-file": "--front-cert={}",
        "--ssl-key-file": "--front-key={}",
        "-md --model-draft --spec-draft-model": "--speculate=draft:{}",
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf": "--speculate=draft:hf:{}",
        "--sleep-idle-seconds": "--idle-unload={}",
        "--spec-default": "--speculate=ngram",
        "--spec-draft-n-max --draft --draft-n": "--draft-max={}",
        "-v --verbose --log-verbose": "--log-level=debug",
        "--log-disable": "--log-level=warning",
        "--log-jsonl": "--log-format=json",
    }
)
# These ask for what is always so, or tune a part of llama-server that has no counterpart here. No answer changes.
UNNEEDED_SWITCHES = """
-cb --cont-batching -kvu --kv-unified -no-kvu --no-kv-unified --cache-prompt --cache-idle-slots --no-cache-idle-slots
--no-context-shift --swa-full --warmup --no-warmup --perf --no-perf -e --escape --no-escape --props --no-slots --ui
--webui --no-ui --no-webui --mmproj-auto --mmproj-offload --repack --op-offload -bs --backend-sampling --log-prefix
--no-log-prefix --log-timestamps --no-log-timestamps --no-log-jsonl --no-skip-chat-parsing -no-ag --no-agent
--models-autoload
""".split()  # noqa: SIM905
UNNEEDED_WITH_VALUE = """
--cache-reuse -sps --slot-prompt-similarity --threads-http -to --timeout --sse-ping-interval -dt --defrag-thold --prio
--prio-batch --poll --poll-batch -lv --verbosity --log-verbosity --log-colors --spec-draft-n-min --draft-n-min
--spec-draft-p-min --draft-p-min -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl
""".split()  # noqa: SIM905
# The values with which a flag asks for what happens here anyway.
_AS_BY_DEFAULT: dict[str, tuple[str, ...]] = _by_name(
    {
        "-t --threads -tb --threads-batch -np --parallel": ("-1",),
        "-mg --main-gpu": ("0",),
        "--reasoning-format": ("auto", "deepseek"),
        "--spec-type": ("none", "draft-simple"),
        "--sleep-idle-seconds": ("-1",),
    }
)
# llama-server has these as switches, and we have them with a value. -fa was a switch in its older versions.
_BARE: dict[str, list[str]] = _by_name({"--metrics --slots": [], "-fa --flash-attn": ["--flash-attn=on"]})
# What to do without a flag that we lack.
INSTEAD: dict[str, str] = _by_name(
    {
        "-mg --main-gpu": "name the GPU with --device",
        "--context-shift": "give --window, the tokens that a request may hold",
        "-hft --hf-token": "set HF_TOKEN",
        "--offline": "set HF_HUB_OFFLINE=1",
        "-mu --model-url -dr --docker-repo": "download the file, and give it to --model",
        "--models-preset": "put each model's flags in a TOML file beside it, in --models-dir",
        "--log-file": "redirect standard error",
        "--grammar --grammar-file -j --json-schema -jf --json-schema-file -l --logit-bias --ignore-eos": (
            "send it in each request"
        ),
        "--dry-sequence-breaker": "send dry_sequence_breakers in each request",
        "--reasoning-format": "reasoning is always apart from the content",
        "--spec-type": "--speculate takes ngram, mtp or draft:MODEL",
    }
)


def _lacking(what: str, advice: str | None = None) -> click.UsageError:
    return click.UsageError(f"kvrelay has no {what}{f': {advice}' if advice else ''}. See {_TABLE}.")


def _next_value(name: str, rest: deque[str]) -> str:
    if not rest:
        raise click.UsageError(f"{name} needs a value")
    return rest.popleft()


def _rewritten(name: str, value: Callable[[], str], ours: Iterable[str]) -> list[str]:
    """Our flags for one of llama-server's that we do not have by that name."""
    if name in UNNEEDED_SWITCHES:
        return []
    if name in UNNEEDED_WITH_VALUE:
        value()
        return []
    if template := TRANSLATED.get(name):
        return [template.format(value()) if "{}" in template else template]
    if name == "--spec-type" and (kind := re.fullmatch(r"(ngram)-[\w-]+|draft-(mtp)", value())):
        return [f"--speculate={kind[1] or kind[2]}"]
    close = difflib.get_close_matches(name, ours, 1, cutoff=0.8)
    raise _lacking(name, INSTEAD.get(name) or (f"the nearest flag is {close[0]}" if close else None))


def translate(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> list[str]:
    """The command line in our own flags, which `takes_value` has by every name. Raises click.UsageError."""
    rest, result = deque(arguments), list[str]()
    while rest:
        name, equals, attached = (word := rest.popleft()).partition("=")
        if not _FLAG.match(word) or (takes_value.get(word[:2]) and re.fullmatch(r"-.-?\d+", word)):
            result.append(word)  # a stray word, which click reports, or a short flag with its number, as in -c512
            continue
        if name.startswith("--"):
            name = name.replace("_", "-")
        has_value = bool(equals) or (bool(rest) and not _FLAG.match(rest[0]))
        if equals and takes_value.get(name, name not in UNNEEDED_SWITCHES):
            rest.appendleft(attached)
        value = functools.partial(_next_value, name, rest)
        if name in _BARE and not has_value:
            result += _BARE[name]
        elif rest and rest[0] in _AS_BY_DEFAULT.get(name, ()):
            value()
        elif name in takes_value:
            result += [name, value()] if takes_value[name] else [name + equals + attached]
        else:
            result += _rewritten(name, value, takes_value)
    return result


class PastedCommand(Command):
    """A command that takes llama-server's flags beside its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        takes_value = {name: not each.is_flag for each in options for name in (*each.opts, *each.secondary_opts)}
        return super().parse_args(ctx, translate(args, takes_value))


def _port(text: str) -> int | None:
    # In the pods of a Kubernetes service named kvrelay, KVRELAY_PORT is that service's URL.
    return None if text.startswith("tcp://") else split_address(f"host:{text}")[1]


_model, _serving = under("The model"), under("Serving")

flags = together(
    _model("--hf-repo", "The same as --model hf:ORG/REPO[:QUANT].", "-hf", "-hfr", metavar="ORG/REPO[:QUANT]"),
    _model("--hf-file", "The file to take from that repository.", "-hff", metavar="FILE"),
    _model("--jinja", "Always on: chats go through the model's template.", is_flag=True, default=True),
    _serving("--host", "Changes the host of --http.", metavar="HOST"),
    _serving("--port", "Changes its port. With another than 8080, gRPC takes a free one.", type=Parsed("n", _port)),
)

_PRECEDENCE = [
    ParameterSource.DEFAULT,
    ParameterSource.DEFAULT_MAP,
    ParameterSource.ENVIRONMENT,
    ParameterSource.COMMANDLINE,
]


def apply(values: dict[str, Any]) -> None:
    """Turns the values of `flags` into those of --model, --http and --grpc, unless these were set more directly."""
    context = click.get_current_context()

    def rank(name: str) -> int:
        return _PRECEDENCE.index(context.get_parameter_source(name) or ParameterSource.DEFAULT)

    def over(name: str, other: str) -> Any:
        return values[name] if rank(name) >= rank(other) else None

    if not values["jinja"]:
        raise _lacking("--no-jinja", "--chat-template takes a template in place of the model's")
    if values["hf_file"] and not values["hf_repo"]:
        raise click.UsageError("--hf-file needs --hf-repo")
    if repository := over("hf_repo", "model"):
        if rank("hf_repo") == rank("model"):
            raise click.UsageError("give --model or --hf-repo, not both")
        repository = repository.removeprefix("hf:")
        file = values["hf_file"]
        values["model"] = f"hf:{repository.partition(':')[0]}:{file}" if file else f"hf:{repository}"
    host, port = over("host", "http"), over("port", "http")
    if host or port is not None:
        usual_host, usual_port = split_address(values["http"] or DEFAULT_HTTP)
        values["http"] = join_address((host or usual_host).strip("[]"), usual_port if port is None else port)
        try:
            split_address(values["http"])
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--host") from None
    # Several servers on one machine are told apart by --port alone.
    if port not in (None, split_address(DEFAULT_HTTP)[1]) and not rank("grpc"):
        values["grpc"] = "127.0.0.1:0"
