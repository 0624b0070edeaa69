"""Names a byte-level BPE tokenizer's way of splitting text, among those built into llama.cpp.

A near match would tokenize some texts wrongly with no error, so only an exact one counts.
"""

import json
from typing import Any

from kvrelay_worker.models.convert.source import SourceModel

# Each step is the regular expression that it isolates, as published in the models' tokenizer.json.
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_WORD, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE))
_QWEN2 = "|".join((_WORD, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE))
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = "|".join((_CASED_WORD, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE))

# The flag is `ignore_merges`, which llama.cpp also derives from the name.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of tokenizer.json (normalizer, pre-tokenizer or post-processor) with its Sequences flattened."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    children = component.get("pretokenizers") or component.get("normalizers") or component.get("processors") or []
    return [step for child in children for step in steps(child)]


def is_byte_level(tokenizer: dict[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("pre_tokenizer")))


def identify(source: SourceModel, tokenizer: dict[str, Any]) -> str:
    for step in steps(tokenizer.get("normalizer")):
        # llama.cpp does not normalize. NFC is let through because it leaves nearly all real text as it is.
        if step["type"] != "NFC":
            raise source.unsupported(f"a tokenizer with a {step['type']} normalizer")
    patterns = tuple(filter(None, map(_pattern, steps(tokenizer["pre_tokenizer"]))))
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    if name := _NAMES.get((patterns, ignore_merges)):
        return name
    described = json.dumps(tokenizer["pre_tokenizer"])
    raise source.unsupported(f"an unknown pre-tokenizer ({described}, ignore_merges={ignore_merges})")


def _pattern(step: dict[str, Any]) -> str | None:
    """The regex that a step splits by, or None. For a step not understood, a text that is no known pattern."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated", "invert": False}:
            return regex
        # Dropping what does not match is the same, for the known patterns: they match every character.
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Removed", "invert": True}:
            return regex if regex != _DIGIT else repr(step)
    return repr(step)
