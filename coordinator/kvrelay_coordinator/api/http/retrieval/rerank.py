"""/v1/rerank. A body with `documents` is answered as Jina and Cohere do, and one with `texts` as TEI does."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.fields import Body, Int32, Json, Objects, named
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay


def _unwrapped(given: Any) -> Any:
    """A text may come as an object with `text`."""
    if not isinstance(given, dict):
        return given
    if given.get("image"):
        raise ValueError("cannot have an image")
    return given.get("text")


_Text = Annotated[str, BeforeValidator(_unwrapped)]


class _Rerank(Body):
    model: str = ""
    query: _Text
    documents: Objects[_Text] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: Annotated[Int32, Field(ge=0)] | None = named("top_n", "top_k")
    return_documents: bool = named("return_documents", "return_text", default=False)
    priority: Int32 | None = None


def _read(values: Json) -> tuple[_Rerank, str]:
    return _Rerank.read(values), _Rerank.names_in(values)["documents"]


async def rerank(relay: Relay, exchange: Exchange, record: Record) -> Response:
    body, field = await exchange.read(_read)
    request = pb.RerankRequest(model=body.model, query=body.query, documents=body.documents, priority=body.priority)
    each = {f"documents[{index}]": f"{field}[{index}]" for index in range(len(body.documents))}
    with renaming({"documents": field, **each}):
        response = await relay.rerank(request, record)
    ranked = sorted(enumerate(response.scores), key=lambda scored: scored[1], reverse=True)[: body.top_n or None]
    results: list[Json] = []
    for index, score in ranked:
        text = {"text": body.documents[index]} if body.return_documents else {}
        if field == "texts":
            results.append({"index": index, "score": score, **text})
        else:
            results.append({"index": index, "relevance_score": score, **({"document": text} if text else {})})
    if field == "texts":
        return json_response(results)
    usage = {"prompt_tokens": response.n_tokens, "total_tokens": response.n_tokens}
    return json_response({"object": "list", "model": response.model, "usage": usage, "results": results})
