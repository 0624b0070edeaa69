"""Helper processes: where a worker runs what a request could make crash, loop or take all memory."""

from kvrelay_worker.helpers.pool import HelperEndedError, Helpers

__all__ = ["HelperEndedError", "Helpers"]
