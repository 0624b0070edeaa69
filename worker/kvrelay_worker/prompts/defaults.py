"""A model's defaults, and how a chat's own wishes for reasoning and template variables go over them."""

from dataclasses import dataclass, field
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_worker.config.answers import EFFORTS
from kvrelay_worker.prompts.conversation import read_kwargs

# The variables with which templates turn reasoning on and off.
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Defaults:
    """What a worker's settings and its model say for requests that say nothing."""

    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    variables: dict[str, Any] = field(default_factory=dict)
    # None: as the template likes.
    reasons: bool | None = None
    effort: str = ""
    budget_tokens: int = -1
    budget_message: str = ""

    def settle(self, chat: pb.Chat, efforts: tuple[str, ...]) -> tuple[dict[str, Any], int | None]:
        """The template's variables, and the most tokens of reasoning. `efforts` are those that the template takes."""
        if chat.reasoning_effort not in ("", *EFFORTS):
            raise InvalidRequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}", field="reasoning_effort")
        if chat.reasoning_budget < -1:
            raise InvalidRequestError("reasoning_budget must be -1 (no limit) or more", field="reasoning_budget")
        budget = chat.reasoning_budget if chat.HasField("reasoning_budget") else self.budget_tokens
        # The last that has an opinion decides.
        opinions = (
            self.reasons,
            True if chat.reasoning_budget > 0 else None,
            chat.reasoning_effort != "none" if chat.reasoning_effort else None,
            False if budget == 0 or chat.continue_final_message else None,
        )
        reasons = next((opinion for opinion in reversed(opinions) if opinion is not None), None)
        variables = self.variables | ({} if reasons is None else dict.fromkeys(_SWITCHES, reasons))
        effort = "none" if reasons is False else chat.reasoning_effort or self.effort
        if nearest := _nearest(effort, efforts):
            variables["reasoning_effort"] = nearest
        asked = read_kwargs(chat.template_kwargs_json)
        # Not every template has a switch, and not every model obeys one.
        if reasons is False and not any(asked.get(name) for name in _SWITCHES):
            budget = 0
        return variables | asked, budget if budget >= 0 else None


def _nearest(effort: str, efforts: tuple[str, ...]) -> str:
    """The level in `efforts` that is nearest to the one asked for. Of two that are as near, it is the higher."""
    if effort in ("", "none"):
        return effort if effort in efforts else ""
    levels = (level for level in reversed(efforts) if level != "none")
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default="")
