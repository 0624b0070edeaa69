"""kvrelay verify"""

import dataclasses
import json
import secrets
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from kvrelay import Client, Completion, WorkerStatus
from kvrelay_cli import display, options
from kvrelay_cli.lenders import lender_table
from kvrelay_cli.options import security
from kvrelay_cli.pairs import TOP_TOKENS, Pair, compare_pairs
from kvrelay_cli.sample import sample_messages
from kvrelay_common.cores import usable_cores
from kvrelay_worker import models
from kvrelay_worker.config.engine import AdapterConfig
from kvrelay_worker.models.adapters import Adapter, adapted_digest, resolve_adapters


def _compare(
    spec: str, adapters: Sequence[Adapter], worker: WorkerStatus, prompt: list[int], answer: Completion
) -> list[dict[str, Any]]:
    """Feeds the cluster's tokens to one bare context, so that a single difference does not derail the rest."""
    from kvrelay_worker.engine.layout import PLAIN_ATTENTION
    from kvrelay_worker.engine.reference import Reference
    from kvrelay_worker.engine.rope import Rope
    from kvrelay_worker.engine.sampler import log_softmax
    from kvrelay_worker.engine.weights import Weights

    files, settings = models.resolve(spec), worker.fingerprint
    if adapted_digest(models.weights_digest(files), adapters) != settings["weights"]:
        advice = " (give its --lora flags too)" if "lora" in settings else ""
        raise click.ClickException(f"{spec} is not the model that {worker.id} serves: their weights differ{advice}")
    with Reference(
        Weights(files.paths, rope=Rope.parse(settings["rope"]), adapters=adapters),
        # Some models choose their RoPE factors by the size of the context.
        worker.cells if "long factors" in settings["rope"] else len(prompt) + len(answer.tokens),
        threads=usable_cores(),
        type_k=settings["type_k"],
        type_v=settings["type_v"],
        flash_attention=PLAIN_ATTENTION not in settings["layout"],
    ) as reference:
        rows = [log_softmax(row) for row in reference.logits(prompt, answer.tokens)]
    return [
        {
            "token": entry.chosen.token,
            "piece": entry.chosen.piece.decode(errors="replace"),
            "cluster": entry.chosen.logprob,
            "local": float(row[entry.chosen.token]),
            "difference": float(np.mean([abs(other.logprob - row[other.token]) for other in entry.top])),
            "same_top_token": int(row.argmax()) == entry.top[0].token,
        }
        for entry, row in zip(answer.logprobs, rows, strict=True)
    ]


def _ask(client: Client, model: str, prompt: list[int], max_tokens: int, decode_worker: str | None) -> Completion:
    """A greedy answer with logprobs, whose state comes from one set of weights."""
    answer = client.generate(
        prompt,
        model=model,
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=TOP_TOKENS,
        window=0,
        cache_salt=secrets.token_hex(8),  # or a cached prompt would skip the handoff
        decode_worker=decode_worker,
    )
    # A local context cannot reproduce a mix of two models, so ask again of one worker.
    return _ask(client, model, prompt, max_tokens, answer.trace.decode_worker) if answer.trace.mixed_weights else answer


def _show_local(report: dict[str, Any], answer: Completion) -> None:
    rows, mean, largest = report["tokens"], report["mean_difference"], report["max_difference"]
    lines = [[ascii(r["piece"]), f"{r['cluster']:.5f}", f"{r['local']:.5f}", f"{r['difference']:.5f}"] for r in rows]
    click.echo(display.table([["TOKEN", "CLUSTER", "LOCAL", f"DIFFERENCE (MEAN OF TOP {TOP_TOKENS})"], *lines]))
    click.echo("\n" + display.trace_report(answer.trace, len(rows)) + "\n")
    verdict = "identical" if not largest else "within" if report["ok"] else "ABOVE"
    click.echo(f"mean difference {mean:.5f}, largest {largest:.5f}: {verdict} (tolerance {report['tolerance']:g})\n")


def _is_sound(pair: Pair, tolerance: float) -> bool:
    """Whether the pair passes. With other weights any drift does, since that is for the operator to judge."""
    return not pair.failed and (pair.mixed_weights or (pair.drift or 0) <= tolerance)


def _show_pairs(pairs: Sequence[Pair], tolerance: float) -> None:
    def figure(value: float | None, form: str = ".5f") -> str:
        return "-" if value is None else format(value, form)

    rows = [["FROM", "TO", "HANDOFF DRIFT", "LARGEST", "SAME TOP TOKEN", "DRIFT ALONE", "LINK MB/S", ""]]
    for pair in pairs:
        note = pair.problem or (
            "other weights" if pair.mixed_weights else "" if _is_sound(pair, tolerance) else "ABOVE"
        )
        speed = figure(pair.link_bytes_per_s and pair.link_bytes_per_s / 1e6, ".0f")
        drifts = (
            figure(pair.drift),
            figure(pair.max_drift),
            figure(pair.same_top_token, ".0%"),
            figure(pair.alone_drift),
        )
        rows.append([pair.sender, pair.receiver, *drifts, speed, note])
    click.echo(display.table(rows) if pairs else "there is no pair of workers to compare")


@options.command("verify")
@security.connected
@options.flag("--model", "The model that the cluster serves. By default, the --model of one of its workers.")
@options.flags_of(AdapterConfig)
@options.flag("--prompt", "Raw text to use in place of the built-in prompt of several pages.")
@options.flag("--max-tokens", "Tokens to compare.", type=click.IntRange(1, 1024), default=32)
@options.flag("--tolerance", "The largest mean difference that passes.", type=click.FloatRange(0), default=0.1)
@options.flag("--local", "Compare with a context on this machine, which loads the model.", is_flag=True, default=True)
@options.flag("--pairs", "Compare each pair of workers, and time its link.", is_flag=True, default=True)
@options.as_json
def command(
    client: Client,
    model: str | None,
    lora: tuple[str, ...],
    lora_scaled: tuple[str, ...],
    prompt: str | None,
    max_tokens: int,
    tolerance: float,
    local: bool,
    pairs: bool,
    as_json: bool,
) -> None:
    """Compare logprobs through a running cluster with a local llama.cpp context, and between its workers.

    \b
    Example:
      kvrelay verify --grpc 10.0.0.1:50051 --no-local
    """
    if not (local or pairs):
        raise click.UsageError("--no-local and --no-pairs leave nothing to compare")
    workers = sorted((w for w in client.status().workers if w.healthy), key=lambda w: w.role == "prefill")
    if not workers:
        raise click.ClickException("the cluster has no healthy worker")
    adapters, known = resolve_adapters(lora, lora_scaled), {known.name: known for known in client.models()}
    digest = model and adapted_digest(models.weights_digest(models.resolve(model)), adapters)
    serving = next((worker for worker in workers if worker.fingerprint["weights"] == digest), workers[0])
    shape = known[serving.model].architecture, known[serving.model].n_vocab
    alike = [w for w in workers if (known[w.model].architecture, known[w.model].n_vocab) == shape]
    tokens = client.tokenize(prompt or sample_messages()[0]["content"], model=serving.model)
    if prompt is None:
        context = min(w.cells // (w.slots if w.fingerprint["exact"] == "true" else 1) for w in alike)
        tokens = tokens[: max(min(context - max_tokens, 1000), 1)]

    report: dict[str, Any] = {"ok": True, "tolerance": tolerance}
    report["lenders"] = {w.id: list(map(dataclasses.asdict, w.lenders)) for w in alike if w.lenders}
    if report["lenders"] and not as_json:
        click.echo(lender_table(alike) + "\n")
    if local:
        answer = _ask(client, serving.model, tokens, max_tokens, None)
        decoder = next((worker for worker in workers if worker.id == answer.trace.decode_worker), serving)
        rows = _compare(model or decoder.source, adapters, decoder, tokens, answer)
        mean, largest = float(np.mean([row["difference"] for row in rows])), max(row["difference"] for row in rows)
        report |= {"ok": mean <= tolerance, "mean_difference": mean, "max_difference": largest, "tokens": rows}
        report["trace"] = dataclasses.asdict(answer.trace)
        if not as_json:
            _show_local(report, answer)
    if pairs:
        compared = list(compare_pairs(client, alike, tokens, max_tokens)) if len(alike) > 1 else []
        report["ok"] &= all(_is_sound(pair, tolerance) for pair in compared)
        report["pairs"] = [dataclasses.asdict(pair) for pair in compared]
        if not as_json:
            _show_pairs(compared, tolerance)
    if as_json:
        click.echo(json.dumps(report))
    if not report["ok"]:
        raise click.exceptions.Exit(1)
