"""The operator's calls for the models that hosts offer."""

from kvrelay.v1 import models_pb2 as mpb
from kvrelay_common.network import typed_errors
from kvrelay_coordinator.api.grpc.inference import Context
from kvrelay_coordinator.fleet.supply import Supply


class ModelService:
    """Passes each call on to the supply."""

    def __init__(self, supply: Supply) -> None:
        self._supply = supply

    @typed_errors
    async def Load(self, request: mpb.LoadRequest, context: Context) -> mpb.LoadResponse:
        return await self._supply.load(request)

    @typed_errors
    async def Unload(self, request: mpb.UnloadRequest, context: Context) -> mpb.UnloadResponse:
        return await self._supply.unload(request)
