"""Which state a worker may take although its fingerprint is another's.

Such state keeps the sender's keys. So it never serves this worker's own prefills, and nothing that this worker computes
on top of it is cached.
"""

from blake3 import blake3

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import fingerprint_digest
from kvrelay_worker.engine.packer import Packer


class Kinship:
    """This worker's kin, which it names to receivers, and the kins whose state it accepts."""

    def __init__(self, packer: Packer, group: str | None) -> None:
        engine = packer.engine
        self._fingerprint, parts = engine.fingerprint_digest, dict(engine.fingerprint)
        if group:
            # The operator vouches for the weights. A slip must still not pair models of different shapes.
            vocabulary = engine.vocabulary
            pieces = blake3(b"\0".join(map(vocabulary.piece, range(vocabulary.size)))).hexdigest()
            parts["weights"] = f"{group} {engine.weights.architecture} {engine.state_sizes()} {pieces}"
        self.kin = fingerprint_digest(parts)
        undrafted = fingerprint_digest({name: value for name, value in parts.items() if name != "draft"})
        self.accepted = {undrafted: Packer(engine), self.kin: packer}

    def packer_for(self, work: wpb.Work, *, receiving: bool) -> Packer:
        """The packer for the work's sections. Raises a Fault unless this worker can take it."""
        if work.fingerprint == self._fingerprint and work.kin in (b"", self.kin):
            return self.accepted[self.kin]
        if receiving and work.fingerprint != self._fingerprint and work.kin in self.accepted:
            return self.accepted[work.kin]
        raise Fault(Reason.FINGERPRINT_MISMATCH, "the worker now has another model or other settings")
