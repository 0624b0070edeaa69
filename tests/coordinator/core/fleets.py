"""Workers that exist only as a coordinator's beliefs, and demands on them."""

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.simulation import Machine, report_of
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import Claim
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.placement.planner import Planner
from kvrelay_coordinator.core.placement.policies.auto import Auto

CPU = Machine(360, 85, state_token_bytes=23_000, prompt_tokens=768)
AUTO = Auto(0.25, 1.0)
BINDING = Binding("simulated", "simulated", CPU.cells, 1)


def fleet(*roles, pinned=False, machines=None):
    directory = Directory([f"{role}-{index}" for index, role in enumerate(roles)])
    for view, role, machine in zip(directory.views, roles, machines or [CPU] * len(roles), strict=True):
        view.update(report_of(machine, view.address, role))
        report(view, pinned=pinned, caches=pinned)
    return directory


def report(view, **changes):
    """The worker reports again, with these fields changed."""
    for name, value in changes.items():
        setattr(view.report, name, value)
    view.update(view.report)


def demand(n_tokens, first=0, **fields):
    return Demand(BINDING, PromptKeys([first, *range(n_tokens - 1)], ""), 128, **fields)


def plan(directory, wanted, policy=AUTO, now_s=0, **history):
    return Planner(directory, policy).plan(wanted, History(**history), {}, now_s)


def hold(view, wanted, n_tokens):
    keys = wanted.prompt.under(view.fingerprint)
    pages = [wpb.CachedPage(key=key) for key in keys.boundaries[1 : n_tokens // 256 + 1]]
    if n_tokens % 256:
        parent = keys.boundaries[n_tokens // 256]
        pages.append(wpb.CachedPage(key=keys.short(n_tokens), parent=parent, short_tokens=n_tokens % 256))
    view.index.update(wpb.WatchResponse(pages_added=pages))


def queue_prompts(view, count):
    view.claims.update(Claim(2000, False, range(2000)) for _ in range(count))


def run_streams(view, count):
    view.claims.update(Claim(100, True) for _ in range(count))
