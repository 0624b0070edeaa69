"""The flags that say how one model is served: a host has them as defaults, and a model's TOML file overrules those."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.options import config_file
from kvrelay_common.settings import items_of
from kvrelay_worker.config import ServingConfig
from kvrelay_worker.config.parsers import split_scale

Flags = dict[str, Any]

_MOST_BYTES = 1 << 20

flags = options.together(
    options.flags_of(ServingConfig),
    options.flag(
        "--role",
        "What the workers are for.",
        topic="Scheduling",
        type=click.Choice(["prefill", "decode", "both"]),
        default="both",
    ),
)
_FLAGS_ALONE = click.command("model")(flags(lambda **_: None))


def _with_paths(given: Mapping[str, Any], change: Callable[[str], str]) -> Flags:
    """The flags, with `change` applied to each that names a file which a worker loads."""
    changed = dict(given)

    def items(name: str) -> list[str]:
        return [item for text in given.get(name) or () for item in items_of(text)]

    if given.get("lora"):
        changed["lora"] = list(map(change, items("lora")))
    if given.get("lora_scaled"):
        scaled = map(split_scale, items("lora_scaled"))
        changed["lora_scaled"] = [f"{change(name)}:{scale}" for name, scale in scaled]
    if (projector := given.get("mmproj")) and projector != "none" and not projector.startswith("hf:"):
        changed["mmproj"] = change(projector)
    kind, _, draft = (given.get("speculate") or "").partition(":")
    if kind == "draft" and draft and not draft.startswith(("hf:", "synthetic:")):
        changed["speculate"] = f"draft:{change(draft)}"
    # Neither a built-in format's name nor Jinja itself.
    if (template := given.get("chat_template")) and "{" not in template and {".", "/"} & {*template}:
        changed["chat_template"] = change(template)
    return changed


def named_files(given: Mapping[str, Any]) -> list[Path]:
    """The adapters, projector, draft model and template that the flags name."""
    paths: list[Path] = []

    def note(name: str) -> str:
        paths.append(Path(os.path.expanduser(name)))
        return name

    _with_paths(given, note)
    return paths


def read(path: Path) -> Flags:
    """A model's own flags, with their paths taken from the file's folder. Raises click.BadParameter, with the line."""

    def locate(name: str) -> str:
        return str(path.parent / os.path.expanduser(name))

    def refuse(key: str) -> str:
        return f"{key!r} cannot be set for one model"

    # A pipe would hold up the host, and so might a model's file that was saved under this name.
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise click.BadParameter(f"{path} is not a regular file of at most {_MOST_BYTES >> 20} MiB")
    own = _with_paths(config_file.read(click.Context(_FLAGS_ALONE), path, on_foreign=refuse), locate)
    if own.get("cache_dir"):
        own["cache_dir"] = locate(own["cache_dir"])
    return own
