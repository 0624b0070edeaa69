"""What the clients ask. It follows from the seed alone, but for follow-up turns, which quote the answer before them."""

import base64
import functools
import io
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

TOP_LOGPROBS = 4
# With these, the longest conversation and its answer fit in this many tokens.
CONTEXT_TOKENS = 1024
_SHORT_TOKENS, _LONG_TOKENS, _SHARED_TOKENS = (4, 60), (250, 600), 270
_QUOTED_CHARS = 40
_SHARED_PREFIXES = 4

_WORDS = "the a of river stone carries north light under seven old bridge and walks small café 日本 to every".split(" ")  # noqa: SIM905
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 0, "maximum": 99},
        "unit": {"enum": ["°C", "°F"]},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": _SCHEMA}}]
_WEIGHTS = {"short": 3, "long": 3, "shared": 3, "chat": 2, "stop": 3, "schema": 1, "tools": 1, "choices": 2, "essay": 1}
_WEIGHTS |= {"image": 2, "window": 2}
_PICTURES = 6
# The share of conversations with a host's model. Each of those models is this many times as popular as the next.
_HOSTED_SHARE, _POPULARITY = 0.25, 5


@dataclass(frozen=True)
class Ask:
    """A request, and how its client will behave."""

    kind: str
    options: dict[str, Any]
    # After this many tokens the client stops reading for `stall_s`, and then cancels or reads on.
    mischief_after: int | None = None
    stall_s: float = 0.0
    cancels: bool = False
    follow_ups: int = 0


@functools.cache
def _picture(number: int) -> dict[str, Any]:
    rng = random.Random(number)
    blocks = Image.frombytes("RGB", (4, 4), rng.randbytes(48))
    blocks.resize((28 * rng.randint(3, 8), 28 * rng.randint(3, 8)), Image.Resampling.NEAREST).save(
        file := io.BytesIO(), "PNG"
    )
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


class Workload:
    """Makes each client's requests from the seed."""

    def __init__(
        self,
        seed: int,
        tokenize: Callable[[str], list[int]],
        *,
        chats: bool,
        tools: bool,
        images: bool,
        windows: bool,
        hosted: Sequence[str] = (),
    ) -> None:
        """The flags say what the model and its cluster can do. `hosted` names the models of its hosts."""
        self._seed, self._hosted = seed, hosted
        able = {"chat": chats, "tools": tools, "image": images and chats, "window": windows}
        self._weights = {kind: weight for kind, weight in _WEIGHTS.items() if able.get(kind, True)}
        self._tokens_per_word = len(tokenize(" ".join(_WORDS))) / len(_WORDS)
        # Drawn from these few tokens, an answer is full of split characters and of half-finished stop strings.
        self._stop_bias = {token: 12.0 for text in ("a", "b", "é") for token in tokenize(text)}

    def _text(self, rng: random.Random, n_tokens: int) -> str:
        return " ".join(rng.choices(_WORDS, k=max(round(n_tokens / self._tokens_per_word), 1)))

    def _sampling(self, rng: random.Random) -> dict[str, Any]:
        options: dict[str, Any] = {"seed": rng.getrandbits(48), "logprobs": TOP_LOGPROBS, "temperature": 0}
        if rng.random() < 0.6:
            options["temperature"] = rng.choice([0.7, 1.0])
            options |= rng.choice([{}, {"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}])
        if rng.random() < 0.4:
            options |= rng.choice([{"repeat_penalty": 1.3}, {"presence_penalty": 0.8}, {"frequency_penalty": 0.5}])
        return options

    def ask(self, client: int, number: int) -> Ask:
        rng = random.Random(f"{self._seed}/request/{client}/{number}")
        (kind,) = rng.choices(list(self._weights), list(self._weights.values()))
        options = self._sampling(rng) | {"max_tokens": rng.randint(8, 48)}
        text = self._text(rng, rng.randint(*(_LONG_TOKENS if kind == "long" else _SHORT_TOKENS)))
        if kind in ("shared", "choices", "essay"):
            shared = random.Random(f"{self._seed}/prefix/{rng.randrange(_SHARED_PREFIXES)}")
            text = f"{self._text(shared, _SHARED_TOKENS)} {text}"
        if kind == "chat":
            options["messages"] = [{"role": "user", "content": self._text(rng, rng.randint(100, 330))}]
        elif kind == "image":
            # After a few leads, the same few pictures: so that they are found in caches, and lie across a page's end.
            lead = self._text(random.Random(f"{self._seed}/lead/{rng.randrange(2)}"), 215)
            pictures = [_picture(rng.randrange(_PICTURES)) for _ in range(rng.randint(1, 2))]
            parts = [{"type": "text", "text": lead}, *pictures, {"type": "text", "text": text}]
            options["messages"] = [{"role": "user", "content": parts}]
        elif kind == "tools":
            options |= {"messages": [{"role": "user", "content": text}], "tools": TOOLS, "tool_choice": "required"}
            options |= {"parallel_tool_calls": False, "max_tokens": 160}
        else:
            options["prompt"] = text
        if kind == "stop":
            options |= {"stop": ["aba", "bb", "éa"], "logit_bias": self._stop_bias, "temperature": 1.0}
        elif kind == "schema":
            options |= {"json_schema": _SCHEMA, "max_tokens": 96}
        elif kind == "choices":
            options |= {"n": rng.randint(2, 3), "temperature": 1.0}
        elif kind == "essay":  # it outgrows the room that it was admitted with, which leads to preemption
            options |= {"max_tokens": rng.randint(130, 300), "ignore_eos": True}
        elif kind == "window":
            options |= {"window": rng.randint(40, 96), "keep": rng.randint(0, 8), "max_tokens": 200, "ignore_eos": True}
        if self._hosted and rng.random() < _HOSTED_SHARE:
            (options["model"],) = rng.choices(self._hosted, [_POPULARITY**-rank for rank in range(len(self._hosted))])
        ask = Ask(kind, options, follow_ups=rng.randint(1, 2) if kind in ("chat", "image") else 0)
        if (luck := rng.random()) < 0.1:
            stall_s = rng.uniform(0.3, 2.0) if luck < 0.04 else 0.0
            return replace(ask, mischief_after=rng.randrange(8), stall_s=stall_s, cancels=luck > 0.03)
        return ask

    def follow_up(self, ask: Ask, answer: str) -> Ask:
        rng = random.Random(f"{self._seed}/turn/{ask.options['seed']}")
        messages = [
            *ask.options["messages"],
            {"role": "assistant", "content": answer[:_QUOTED_CHARS]},
            {"role": "user", "content": self._text(rng, rng.randint(*_SHORT_TOKENS))},
        ]
        options = self._sampling(rng) | {"messages": messages, "max_tokens": rng.randint(8, 48)}
        if "model" in ask.options:
            options["model"] = ask.options["model"]
        return Ask("follow_up", options, follow_ups=ask.follow_ups - 1)

    def probe(self, name: str, model: str | None = None) -> Ask:
        """A request that no cache has seen."""
        rng = random.Random(f"{self._seed}/probe/{name}")
        options = self._sampling(rng) | {"prompt": self._text(rng, 300), "max_tokens": 8, "cache_salt": name}
        return Ask("probe", options | {"model": model} if model else options)
