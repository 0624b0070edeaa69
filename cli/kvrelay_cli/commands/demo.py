"""kvrelay demo"""

import click

from kvrelay import LocalCluster
from kvrelay_cli import display, options
from kvrelay_cli.sample import QUESTION, sample_messages
from kvrelay_worker import models


@options.command("demo")
@options.model
def command(model: str) -> None:
    """Start a cluster on this machine, and show one handoff."""
    files = models.resolve(model)  # here, where its progress bar can be seen
    click.echo(f"Starting a coordinator, a prefill worker and a decode worker, with {files.name}.")
    with LocalCluster(model, route="remote", http="off") as cluster:
        rows = [(worker.id, worker.address, worker.backend) for worker in cluster.client.status().workers]
        click.echo(display.table([("coordinator", cluster.address, ""), *rows]))
        click.echo(f"\nThe prompt is a lighthouse keeper's handbook, and then a question:\n> {QUESTION}\n")
        bar = display.ProgressBar()
        with cluster.client.stream(messages=sample_messages(), temperature=0, max_tokens=96, on_progress=bar) as stream:
            display.show_answer(stream, bar)
            answer = stream.result()
    click.echo("\n" + display.trace_report(answer.trace, len(answer.tokens)))
    if answer.trace.route != "remote":
        raise click.ClickException(f"the handoff fell back to a local prefill: {answer.trace.fallback_reason}")
