"""Reads recorded traffic, in Mooncake's JSONL or Azure's CSV, and makes requests with its lengths and prefixes."""

import csv
import io
import itertools
import json
import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import webencodings

from kvrelay_cli.bench.target import BenchError
from kvrelay_cli.bench.workloads import Ask, words

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
# The sizes that one of `hash_ids` may stand for. Mooncake's own comes first.
_BLOCK_TOKENS = (512, *(2**power for power in range(14)))
_MAX_TOKENS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Recorded:
    """One request of a trace."""

    prompt_tokens: int
    output_tokens: int
    # Its time, which only the difference from other requests' gives a meaning.
    at_s: float | None = None
    session: Hashable | None = None
    # The pause after the last answer of its session.
    delay_s: float | None = None
    # Prompts whose first ids are equal start with the same blocks of tokens.
    blocks: tuple[Hashable, ...] = ()


def _amount(row: Mapping[str, Any], name: str) -> float:
    if (value := row.get(name)) is None:
        raise ValueError(f"there is no {name}")
    try:
        amount = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{name} is {value!r}, and should be a plain number, zero or more")
    return amount


def _count(row: Mapping[str, Any], name: str) -> int:
    # In a spreadsheet's text, 1.000 may stand for a thousand.
    ambiguous = isinstance(row.get(name), str) and len(row[name].strip().partition(".")[2]) == 3
    if not (count := _amount(row, name)).is_integer() or count > _MAX_TOKENS or ambiguous:
        raise ValueError(f"{name} is {row[name]!r}, and should be a whole number of tokens, up to {_MAX_TOKENS}")
    return int(count)


def _mooncake_request(line: str) -> Recorded:
    if not isinstance(row := json.loads(line), dict):
        raise ValueError("it should be one JSON object")
    session, blocks = row.get("session_id"), row.get("hash_ids") or []
    if not isinstance(blocks, list) or not all(isinstance(block, int | float | str) for block in blocks):
        raise ValueError("hash_ids should be a list of numbers")
    if isinstance(session, list | dict):
        raise ValueError("session_id should be a number or a string")
    at_s, delay_s = (None if row.get(name) is None else _amount(row, name) / 1000 for name in ("timestamp", "delay"))
    return Recorded(
        prompt_tokens=_count(row, "input_length"),
        output_tokens=_count(row, "output_length"),
        at_s=at_s,
        session=session,
        delay_s=delay_s,
        blocks=tuple(blocks),
    )


def _azure_request(row: Mapping[str, str]) -> Recorded:
    try:
        moment = datetime.fromisoformat(row.get("TIMESTAMP", "").strip())
    except ValueError:
        raise ValueError(f"TIMESTAMP is {row.get('TIMESTAMP')!r}, and should be like 2023-11-16 18:15:46.68") from None
    return Recorded(
        prompt_tokens=_count(row, "ContextTokens"),
        output_tokens=_count(row, "GeneratedTokens"),
        at_s=moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(),
    )


def _azure_rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, by its line. The header's own punctuation tells the delimiter."""
    columns = {name.lower(): name for name in _COLUMNS}
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            header = [columns.get("".join(filter(str.isalnum, cell)).lower(), cell) for cell in cells]
            if set(header) >= set(_COLUMNS):
                for row in reader:
                    if "".join(row[len(header) :]).strip():
                        raise ValueError(f"line {reader.line_num} has more cells than the header")
                    if "".join(row).strip() and row != cells and not row[0].startswith("#"):
                        yield reader.line_num, dict(zip(header, row, strict=False))
                return
    raise ValueError(f"it is neither JSONL, with an object on each line, nor CSV with {', '.join(_COLUMNS)}")


def read_trace(path: Path) -> list[Recorded]:
    """The requests of a file, in its order. Raises BenchError, which names the line that is wrong."""
    requests, timed, place = [], set(), ""
    try:
        text = webencodings.decode(path.read_bytes(), "utf-8")[0]
        is_json = text.lstrip().startswith("{")
        lines = ((number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip())
        row: Any
        for number, row in lines if is_json else _azure_rows(text):
            place = f", line {number}"
            requests.append(_mooncake_request(row) if is_json else _azure_request(row))
            if requests[-1].session is None:
                timed.add(requests[-1].at_s is not None)
            if len(timed) > 1:
                raise ValueError("either every request without a session_id has a timestamp, or none has")
            place = ""
    except json.JSONDecodeError as error:
        raise BenchError(f"{path}{place}: it should be one JSON object ({error.msg}, column {error.colno})") from None
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise BenchError(f"{path}{place}: {error}") from None
    if not requests:
        raise BenchError(f"{path} holds no request")
    return requests


def block_tokens_of(trace: Sequence[Recorded]) -> int:
    """How many tokens one of `hash_ids` stands for, by the lengths. A last, partial block may have an id or not."""
    hashed = [request for request in trace if request.blocks]
    for size in _BLOCK_TOKENS:
        if all(abs(len(request.blocks) - request.prompt_tokens / size) < 1 for request in hashed):
            return size
    raise BenchError("the trace's lengths do not show how many tokens one of hash_ids stands for: give --block-tokens")


def select(trace: Sequence[Recorded], sessions: int | None, requests: int | None) -> list[Recorded]:
    """The first requests of the first sessions, in the order of time. A request with no session counts as one."""
    keys = [("alone", index) if each.session is None else each.session for index, each in enumerate(trace)]
    chosen = set(list(dict.fromkeys(keys))[:sessions])
    kept = [each for each, key in zip(trace, keys, strict=True) if key in chosen]
    if all(each.at_s is not None for each in kept):
        kept.sort(key=lambda each: each.at_s or 0.0)
    return kept[:requests]


def at_rate(trace: Sequence[Recorded], rate_per_s: float) -> list[Recorded]:
    """The trace with its times stretched to a mean rate.

    Requests with one timestamp are spread out up to the next, since no rate would thin out such a burst.
    """
    groups = [(at_s, list(group)) for at_s, group in itertools.groupby(trace, lambda each: each.at_s or 0.0)]
    starts = [at_s for at_s, _ in groups]
    last_pause_s = (starts[-1] - starts[0]) / (len(trace) - len(groups[-1][1])) if len(groups) > 1 else 1.0
    ends = [*starts[1:], starts[-1] + last_pause_s * len(groups[-1][1])]
    stretch = len(trace) / rate_per_s / (ends[-1] - starts[0])
    return [
        replace(each, at_s=stretch * (start_s - starts[0] + (end_s - start_s) * index / len(group)))
        for (start_s, group), end_s in zip(groups, ends, strict=True)
        for index, each in enumerate(group)
    ]


@dataclass(frozen=True)
class Scaling:
    """How a trace's lengths become those of requests."""

    scale: float
    block_tokens: int

    def tokens(self, recorded: int) -> int:
        return max(round(recorded * self.scale), 1)

    def ask(self, request: Recorded, seed: str, index: int) -> Ask:
        """Under one seed, prompts share the words of the blocks that they share. The rest is the request's own."""
        length, parts, end = self.tokens(request.prompt_tokens), [], 0
        for count, block in enumerate(request.blocks, 1):
            start, end = end, min(round(count * self.block_tokens * self.scale), length)
            parts.append(words(random.Random(f"{seed}-block-{block}"), end - start))
        parts.append(words(random.Random(f"{seed}-request-{index}"), length - end))
        return Ask("".join(parts), self.tokens(request.output_tokens))
