"""The coordinator's own defaults for a request, which both fronts fill in."""

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.config import CoordinatorConfig


def fill_in(request: pb.GenerateRequest, config: CoordinatorConfig) -> None:
    """Sets --n-predict and --seed where the request has no value of its own."""
    if config.n_predict != -1 and not request.HasField("max_tokens"):
        request.max_tokens = config.n_predict
    if config.seed != -1 and not request.sampling.HasField("seed"):
        request.sampling.seed = config.seed
