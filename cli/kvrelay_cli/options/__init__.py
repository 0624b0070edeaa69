"""The flags that several commands share. A server's own are declared with its settings, in its config package."""

from kvrelay_cli.options.base import command, flag, flags_of, given, passed_on, together, under
from kvrelay_cli.options.servers import server
from kvrelay_common.settings import ADDRESS, ADDRESSES, SECONDS, SIZE, Parsed
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_worker.models import DEFAULT_MODEL

__all__ = [
    "ADDRESS",
    "ADDRESSES",
    "SECONDS",
    "SIZE",
    "Parsed",
    "command",
    "flag",
    "flags_of",
    "given",
    "passed_on",
    "server",
    "together",
    "under",
]

_MODEL_HELP = (
    "A GGUF file; hf:org/repo[:quant] for a GGUF or Llama safetensors repository on Hugging Face; or synthetic:NAME "
    "for random weights (wide-vocab, wide-state, 8b, moe)."
)
model = flag("--model", _MODEL_HELP, "-m", topic="The model", default=DEFAULT_MODEL)
required_model = flag("--model", _MODEL_HELP, "-m", topic="The model", required=True)
as_json = flag("--json", "Print JSON.", "as_json", is_flag=True)
coordinators = flag(
    "--grpc", "The coordinator, or several.", topic="The cluster", type=ADDRESSES, default=CoordinatorConfig.grpc
)

_prompt, _sampling = under("The prompt"), under("Sampling")

raw = _prompt("--raw", "Send the prompt as it is, without the chat template.", is_flag=True)

prompting = together(
    _prompt("--model", "The model's name, if the cluster serves several."),
    _prompt("--system", "A system message."),
    _prompt("--cache-salt", "Requests share cached state only if this is equal."),
)

sampling = together(
    prompting,
    _sampling("--max-tokens", "The longest answer. By default, until the context is full.", type=int),
    _sampling("--temperature", "0 is greedy. By default, 1.", type=float),
    _sampling("--top-k", "Keep only this many most likely tokens.", type=int),
    _sampling("--top-p", "Keep the most likely tokens up to this total probability.", type=float),
    _sampling("--min-p", "Keep tokens at least this fraction as likely as the best.", type=float),
    _sampling("--seed", "By default, random.", type=int),
    _prompt("--priority", "Lower goes sooner. By default, 0.", type=int),
)
