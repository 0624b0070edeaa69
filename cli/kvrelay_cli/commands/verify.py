"""kvrelay verify"""

import dataclasses
import json
import secrets
from typing import Any

import click
import numpy as np

from kvrelay import Client, Completion, WorkerStatus
from kvrelay_cli import display, options
from kvrelay_cli.cores import usable_cores
from kvrelay_cli.options import security
from kvrelay_cli.sample import sample_messages
from kvrelay_worker import models

_TOP_TOKENS = 10


def _compare(spec: str, worker: WorkerStatus, prompt: list[int], answer: Completion) -> list[dict[str, Any]]:
    """Feeds the cluster's tokens to one bare context, so that a single difference does not derail the rest."""
    from kvrelay_worker.engine.reference import Reference
    from kvrelay_worker.engine.sampler import log_softmax
    from kvrelay_worker.engine.weights import Weights

    files, settings = models.resolve(spec), worker.fingerprint
    if models.weights_digest(files) != settings["weights"]:
        raise click.ClickException(f"{spec} is not the model that {worker.id} serves: their weights differ")
    with Reference(
        Weights(files.paths),
        len(prompt) + len(answer.tokens),
        threads=usable_cores(),
        type_k=settings["type_k"],
        type_v=settings["type_v"],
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


@click.command("verify")
@security.connected
@options.flag("--model", "The model that the cluster serves. By default, the --model of one of its workers.")
@options.flag("--prompt", "Raw text to use in place of the built-in prompt of several pages.")
@options.flag("--max-tokens", "Tokens to compare.", type=click.IntRange(1), default=32)
@options.flag("--tolerance", "The largest mean difference that passes.", type=click.FloatRange(0), default=0.1)
@options.as_json
def command(
    client: Client, model: str | None, prompt: str | None, max_tokens: int, tolerance: float, as_json: bool
) -> None:
    """Compare logprobs through a running cluster with those of one local llama.cpp context."""
    workers = sorted((w for w in client.status().workers if w.healthy), key=lambda w: w.role == "prefill")
    if not workers:
        raise click.ClickException("the cluster has no healthy worker")
    digest = model and models.weights_digest(models.resolve(model))
    serving = next((worker for worker in workers if worker.fingerprint["weights"] == digest), workers[0])
    tokens = client.tokenize(prompt or sample_messages()[0]["content"], model=serving.model)
    if prompt is None:
        context = next(known.context_tokens for known in client.models() if known.name == serving.model)
        tokens = tokens[: max(min(context - max_tokens, 1000), 1)]
    answer = client.generate(
        tokens,
        model=serving.model,
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=_TOP_TOKENS,
        cache_salt=secrets.token_hex(8),  # or a cached prompt would skip the handoff
    )
    decoder = next((worker for worker in workers if worker.id == answer.trace.decode_worker), serving)
    rows = _compare(model or decoder.source, decoder, tokens, answer)
    differences = [row["difference"] for row in rows]
    mean, largest = float(np.mean(differences)), max(differences)
    if as_json:
        summary = {"ok": mean <= tolerance, "mean_difference": mean, "max_difference": largest, "tolerance": tolerance}
        click.echo(json.dumps({**summary, "tokens": rows, "trace": dataclasses.asdict(answer.trace)}))
    else:
        lines = [
            [ascii(r["piece"]), f"{r['cluster']:.5f}", f"{r['local']:.5f}", f"{r['difference']:.5f}"] for r in rows
        ]
        click.echo(display.table([["TOKEN", "CLUSTER", "LOCAL", f"DIFFERENCE (MEAN OF TOP {_TOP_TOKENS})"], *lines]))
        click.echo("\n" + display.trace_report(answer.trace, len(rows)) + "\n")
        verdict = "identical" if not largest else "within" if mean <= tolerance else "ABOVE"
        click.echo(f"mean difference {mean:.5f}, largest {largest:.5f}: {verdict} (tolerance {tolerance:g})")
    if mean > tolerance:
        raise click.exceptions.Exit(1)
