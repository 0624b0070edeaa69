"""kvrelay requests"""

import dataclasses
import json
from typing import Any

import click

from kvrelay import Client, DeadlineExceededError, RequestInfo, UnavailableError
from kvrelay_cli import display, options
from kvrelay_cli.options import security

_TIMEOUT_S = 10.0


def _row(request: RequestInfo) -> list[object]:
    cells = [request.id, request.key, request.model, request.api, request.phase, request.priority]
    cells += [request.prompt_tokens, request.generated_tokens, f"{request.age_s:.1f} s"]
    return ["-" if cell == "" else cell for cell in (*cells, ",".join(request.workers), request.client_request_id)]


def _table(requests: list[RequestInfo]) -> str:
    titles = ["ID", "KEY", "MODEL", "API", "PHASE", "PRIORITY", "PROMPT", "ANSWER", "AGE", "WORKERS", "X-REQUEST-ID"]
    return display.table([titles, *map(_row, requests)]) if requests else "no request is running"


def _listed(client: Client, key_name: str | None) -> list[RequestInfo]:
    return [request for request in client.requests(timeout=_TIMEOUT_S) if key_name in (None, request.key)]


def _cancel(client: Client, ids: tuple[str, ...], key_name: str | None) -> dict[str, list[RequestInfo]]:
    """What each id has cancelled."""
    ids = ids or tuple(request.id for request in _listed(client, key_name))
    return {each: client.cancel_request(each, timeout=_TIMEOUT_S) for each in ids}


@options.command("requests")
@click.argument("action", type=click.Choice(["list", "cancel"]), default="list")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@options.flag("--key-name", "All the requests of the key with this name, and no others.", metavar="NAME")
@options.coordinators
@security.caller
@options.as_json
def command(
    action: str, ids: tuple[str, ...], key_name: str | None, grpc: tuple[str, ...], as_json: bool, **values: Any
) -> None:
    """List or cancel the requests that run or wait, at each coordinator of --grpc.

    The cluster token reaches all requests, and a key its own. An ID is a request's, its answer's, or its x-request-id.

    \b
    Examples:
      kvrelay requests
      kvrelay requests cancel 5f0c1b2e9a7d4c3b8e6f1a20
      kvrelay requests cancel --key-name batch --cluster-token-file certs/cluster.token
    """
    if action == "list" and ids:
        raise click.UsageError("only `cancel` takes ids")
    if action == "cancel" and bool(ids) == (key_name is not None):
        raise click.UsageError("give `cancel` either ids or --key-name")
    credentials, missing = security.take_credentials(values), set(ids)
    found: list[RequestInfo] = []
    failures = []
    for address in grpc:
        try:
            with Client(address, **credentials) as client:
                if action == "list":
                    found += _listed(client, key_name)
                    continue
                for each, cancelled in _cancel(client, ids, key_name).items():
                    found += cancelled
                    if cancelled:
                        missing.discard(each)
        except (UnavailableError, DeadlineExceededError) as error:
            failures.append(f"{address}: {error}")
    if len(failures) == len(grpc):
        raise click.ClickException("\n".join(failures))
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(request) for request in found]))
    else:
        click.echo(_table(found) if action == "list" else f"cancelled {len(found)} request(s)")
    if missing:
        names = display.printable(", ".join(sorted(missing)))
        failures.append(f"no running request that you may cancel has the id {names}")
    if failures:
        raise click.ClickException("\n".join(failures))
