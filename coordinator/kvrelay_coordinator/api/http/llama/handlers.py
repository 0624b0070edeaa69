"""llama-server's routes for completions, templates and the state of the server."""

from starlette.responses import Response

from kvrelay.errors import UnavailableError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import generating
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.llama import request, settings
from kvrelay_coordinator.api.http.llama.answer import NativeAnswer, NativeInterlude
from kvrelay_coordinator.api.http.openai import completion as openai_completion
from kvrelay_coordinator.api.http.openai import handlers as openai
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay


async def _answer(relay: Relay, exchange: Exchange, record: Record, asked: request.NativeCall) -> Response | None:
    async with generating.admitted(relay, exchange, record, asked.call, NativeInterlude(asked.call)) as generation:
        answer = NativeAnswer(asked, generation, _served(relay, generation.started.model).context_tokens)
        return await generating.send(exchange, asked.call, answer)


async def complete(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    return await _answer(relay, exchange, record, await exchange.read(request.completion))


async def infill(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    return await _answer(relay, exchange, record, await exchange.read(request.infill))


def _read_either(values: Json) -> Call | request.NativeCall:
    is_openai = values.get("model") is not None and values.get("n_predict") is None
    return openai_completion.call(values) if is_openai else request.completion(values)


async def complete_either_way(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    """/completions is llama-server's route, and also OpenAI's without /v1, whose clients always name a model."""
    asked = await exchange.read(_read_either)
    if isinstance(asked, Call):
        return await openai.answer_completion(relay, exchange, record, asked)
    return await _answer(relay, exchange, record, asked)


async def apply_template(relay: Relay, exchange: Exchange) -> Response:
    tokenized = await generating.tokenize(relay, await openai.read_chat(relay, exchange), with_text=True)
    return json_response({"prompt": tokenized.text})


def _served(relay: Relay, name: str) -> pb.Model:
    if (model := relay.model(name)) is None:
        raise UnavailableError("no worker has loaded the model yet")
    return model


def _decoding_workers(relay: Relay, model: pb.Model) -> list[pb.WorkerStatus]:
    """The workers whose slots can hold a request's answer."""
    ready = [worker for worker in relay.status().workers if worker.model == model.name and worker.state == "ready"]
    return [worker for worker in ready if worker.role != "prefill"] or ready


async def props(relay: Relay, exchange: Exchange) -> Response:
    """Describes a model as llama-server describes its only one."""
    asked = pb.DescribeModelRequest(model=exchange.request.query_params.get("model", ""))
    described = await relay.describe_model(asked)
    model, config = _served(relay, described.model), relay.config
    workers, params = (
        _decoding_workers(relay, model),
        settings.of_model(described.defaults, config.n_predict, config.seed),
    )
    return json_response(
        {
            "default_generation_settings": {"n_ctx": model.context_tokens, "params": params},
            "total_slots": sum(worker.slots for worker in workers),
            "model_alias": model.name,
            "model_path": workers[0].source if workers else "",
            "modalities": {"vision": model.takes_images, "audio": False},
            "chat_template": described.chat_template,
            **({"chat_template_tool_use": described.tool_use_template} if described.tool_use_template else {}),
            "chat_template_caps": dict(described.template_caps),
            "bos_token": described.bos_token,
            "eos_token": described.eos_token,
            "endpoint_slots": True,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "is_sleeping": False,
            "build_info": "kvrelay",
        }
    )


async def slots(relay: Relay, exchange: Exchange) -> Response:
    """A worker reports how many of its slots are busy, not which, so its busy ones are listed first."""
    query = exchange.request.query_params
    model = _served(relay, query.get("model", ""))
    found = [(worker, index) for worker in _decoding_workers(relay, model) for index in range(worker.slots)]
    listed = [
        {"id": number, "worker": worker.id, "n_ctx": model.context_tokens, "is_processing": index < worker.slots_busy}
        for number, (worker, index) in enumerate(found)
    ]
    if query.get("fail_on_no_slot", "0") not in ("0", "false") and all(slot["is_processing"] for slot in listed):
        raise UnavailableError("no slot is free")
    return json_response(listed)
