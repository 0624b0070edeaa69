"""llama-server's routes for loading and unloading a model, which are an operator's."""

from starlette.responses import Response

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import models_pb2 as mpb
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.fields import Body
from kvrelay_coordinator.requests.relay import Relay


class _Asked(Body):
    model: str
    host: str = ""


async def _read(relay: Relay, exchange: Exchange) -> _Asked:
    relay.config.security.admit_operator(exchange.request.headers.items())
    return await exchange.read(_Asked.read)


async def load(relay: Relay, exchange: Exchange) -> Response:
    asked = await _read(relay, exchange)
    done = await relay.supply.load(mpb.LoadRequest(model=asked.model, host=asked.host))
    if not done.changed:
        raise InvalidRequestError(f"model is already running on {done.host}", field="model")
    return json_response({"success": True, "host": done.host})


async def unload(relay: Relay, exchange: Exchange) -> Response:
    asked = await _read(relay, exchange)
    done = await relay.supply.unload(mpb.UnloadRequest(model=asked.model, host=asked.host))
    if not done.hosts:
        raise InvalidRequestError("model is not running on any host", field="model")
    return json_response({"success": True, "hosts": list(done.hosts)})
