"""The parts of a worker that has loaded its model."""

from dataclasses import dataclass

from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.helpers import Helpers
from kvrelay_worker.images.vision import Vision
from kvrelay_worker.scheduler.scheduler import Scheduler
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.kinship import Kinship
from kvrelay_worker.state.matching import Reuse
from kvrelay_worker.transfer.links import Links


@dataclass(frozen=True)
class Runtime:
    """On the event loop, read `engine` and `scheduler` freely, but act on them only through `thread`."""

    model_name: str
    engine: Engine
    scheduler: Scheduler
    thread: EngineThread
    cache: Cache
    links: Links
    helpers: Helpers
    grammars: Grammars
    kinship: Kinship
    vision: Vision | None

    @property
    def reuse(self) -> Reuse:
        return Reuse(self.scheduler.packer.needs_checkpoint, self.engine.exact, bool(self.engine.weights.window_tokens))
