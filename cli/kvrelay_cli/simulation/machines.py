"""A simulated worker's speeds, and the report that a real one with those speeds would send."""

from dataclasses import dataclass

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pace import Line, Pace

# The shape of prefill cost, as measured for a small model on a CPU: the depth at which a token's time has doubled,
# in an efficient chunk and in a smaller one, and how much more a small chunk's token costs at the start.
_LARGE_DOUBLING_TOKENS, _SMALL_DOUBLING_TOKENS, _SMALL_CHUNK_COST = 1700, 450, 1.2
# The same depth for a large model on a GPU, where a small chunk's tokens cost no more.
_GPU_DOUBLING_TOKENS = 30_000
# A machine counts as a GPU if a further stream adds less than this share to a step.
_GPU_SHARE = 0.25


@dataclass(frozen=True)
class Machine:
    """A simulated worker's speeds and room. The speeds are for prompts of `prompt_tokens`."""

    prefill_tokens_per_s: float
    step_tokens_per_s: float
    # What each further stream adds to a step, as a share of it: near 1 on a CPU, near 0 on a GPU.
    stream_share: float = 1.0
    state_token_bytes: int = 0
    prompt_tokens: int = 0
    slots: int = 8
    cells: int = 1 << 24

    @property
    def pace(self) -> Pace:
        """What streams do not add to a step is the cost of a pass, up to half of the time of a prompt."""
        is_gpu, step_s = self.stream_share < _GPU_SHARE, 1 / self.step_tokens_per_s
        doubling, pass_tokens = (_GPU_DOUBLING_TOKENS, 2048) if is_gpu else (_LARGE_DOUBLING_TOKENS, 256)
        pass_s = min((1 - self.stream_share) * step_s, pass_tokens / self.prefill_tokens_per_s / 2)
        base_s = (1 / self.prefill_tokens_per_s - pass_s / pass_tokens) / (1 + self.prompt_tokens / 2 / doubling)
        large, small_s = Line(base_s, base_s / doubling), _SMALL_CHUNK_COST * base_s
        small = large if is_gpu else Line(small_s, small_s / _SMALL_DOUBLING_TOKENS)
        return Pace(
            large,
            small,
            step_s,
            self.stream_share * step_s,
            self.state_token_bytes,
            pass_s=pass_s,
            pass_tokens=pass_tokens,
        )


def report_of(machine: Machine, name: str, role: str) -> wpb.WatchResponse:
    status = pb.WorkerStatus(
        id=name, role=role, state="ready", model="simulated", slots=machine.slots, cells=machine.cells
    )
    status.fingerprint["weights"] = "simulated"
    return wpb.WatchResponse(status=status, context_tokens=machine.cells, n_vocab=1 << 20, pace=machine.pace.to_proto())
