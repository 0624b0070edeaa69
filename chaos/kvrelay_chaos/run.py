"""One whole run, as a function: `assert run(Settings(duration=20), tmp_path).problems == []`."""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from kvrelay_chaos import checker, history, stages, subjects, timeline
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.faults import KINDS, equipped
from kvrelay_chaos.oracle import Oracle
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.workload import TOOLS, Workload
from kvrelay_worker import models

HISTORY_FILE, TIMELINE_FILE = "history.jsonl", "timeline.svg"


def _workload(seed: int, oracle: Oracle, *, exact: bool, hosted: Sequence[str]) -> Workload:
    messages = [{"role": "user", "content": "Hello"}]
    return Workload(
        seed,
        lambda text: oracle.vocabulary.tokenize(text, parse_special=False),
        chats=oracle.accepts(messages=messages),
        tools=oracle.accepts(messages=messages, tools=TOOLS, tool_choice="required"),
        images=oracle.sees,
        windows=not exact,
        hosted=hosted,
    )


def run(settings: Settings, folder: Path, say: stages.Say = lambda _: None) -> checker.Report:
    """Runs a cluster under faults and judges it. `folder` must be new or empty, and gets history, logs and picture."""
    if unknown := set(settings.only) - KINDS.keys():
        raise ValueError(f"there is no fault called {min(unknown)!r}")
    settings = equipped(settings)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    with ExitStack() as outer:
        # Beside the results, since the system's temporary folder may be RAM, and a model is large.
        scratch = Path(outer.enter_context(tempfile.TemporaryDirectory(prefix="weights-", dir=folder)))
        model = subjects.model_under_test(settings, scratch)
        other = None if settings.same_weights else subjects.look_alike(model, scratch / "other")
        mmproj = subjects.projector_under_test(settings, scratch)
        digests = {files: models.weights_digest(files) for files in (model, other) if files}
        hosted = subjects.hosted_models(model, settings.hosts, scratch)
        digests |= {version.files: version.weights for versions in hosted.values() for version in versions}
        oracles = {
            digest: outer.enter_context(closing(Oracle(files, settings.tolerance, settings.threads, mmproj)))
            for files, digest in digests.items()
        }
        workload = _workload(settings.seed, oracles[digests[model]], exact=settings.is_exact, hosted=list(hosted))

        say(f"starting a cluster for {model.name}")
        with ExitStack() as live:
            record = live.enter_context(history.History(folder / HISTORY_FILE))
            cluster = Cluster(live, folder, settings, record, model, other, mmproj, hosted)
            weights = {worker.name: digests[model] for worker in cluster.workers}
            if cluster.stranger and other:
                weights[cluster.stranger.name] = digests[other]
            record.add(history.Fleet(weights, [node.name for node in cluster.coordinators], model.name))
            cluster.offer(model.name, sorted(set(weights.values())))
            for name, versions in hosted.items():
                cluster.offer(name, [versions[0].weights])
            asyncio.run(stages.perform(cluster, workload, record, say))
            end_s = record.now_s()

        say(f"checking {record.requests} requests")
        report = checker.check(history.read(folder / HISTORY_FILE), oracles)
    title = (
        f"{model.name}, seed {settings.seed}: {report.requests} requests, {report.faults} faults, "
        f"{report.wrong} wrong, {report.failed} failed, {report.leaked} leaked"
    )
    picture = timeline.draw(history.read(folder / HISTORY_FILE), report.verdicts, title, end_s, settings.clients)
    (folder / TIMELINE_FILE).write_text(picture, encoding="utf-8")
    return report
