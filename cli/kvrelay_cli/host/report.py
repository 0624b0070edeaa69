"""What a host tells the coordinators that attend it. Names leave the machine, and paths do not."""

import re

from kvrelay.v1 import host_pb2 as hpb
from kvrelay_cli.host.host import Host
from kvrelay_cli.host.room import Model

_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/]+/)+""")
_MOST_REASON_CHARS = 2000


def without_folders(host: Host, text: str) -> str:
    """The text, with the models' files named from their folder, and any others by their names alone."""
    folder = str(host.folder.path)
    text = _FOLDERS.sub("", text.replace(f"{folder}/", "").replace(folder, "the models' folder"))
    return text.encode(errors="replace").decode()[:_MOST_REASON_CHARS]


def _describe(host: Host, model: Model, now_s: float) -> hpb.HostedModel:
    offer, tenants = host.offers[model.name], host.room.tenants_of(model)
    described = hpb.HostedModel(
        name=model.name,
        aliases=offer.aliases,
        status="unloaded",
        queued=model.queued_s is not None,
        failure=without_folders(host, model.failure),
        exit_code=model.exit_code,
        load_s=model.load_s,
        size_bytes=offer.size_bytes,
        role=offer.flags["role"],
        images=offer.flags.get("mmproj") not in (None, "none"),
        withdrawn=model.withdrawn,
    )
    for tenant in tenants:
        worker = host.workers[tenant]
        if tenant.ready_s is not None:
            described.workers.add(id=worker.berth.id, port=worker.berth.port, retiring=bool(tenant.leaving))
        elif not tenant.leaving:
            described.status, described.progress = "loading", worker.progress
    if serving := next((tenant for tenant in tenants if tenant.is_serving), None):
        is_idle = not serving.busy and model.need is None
        described.status, described.progress = "loaded", host.workers[serving].progress
        # In whole seconds, or every report would differ from the last.
        described.idle_s = max(int(now_s - serving.used_s), 0.001) if is_idle else 0.0
    return described


def describe(host: Host, now_s: float) -> hpb.AttendResponse:
    room, most_workers = host.room, host.config.most_workers
    return hpb.AttendResponse(
        id=host.id,
        models=[_describe(host, model, now_s) for _, model in sorted(room.models.items())],
        models_max=most_workers,
        free_room=0 if room.draining or room.paused else most_workers - len(room.tenants),
        draining=room.draining,
    )
