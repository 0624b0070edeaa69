"""kvrelay invite"""

import sys
from pathlib import Path

import click

from kvrelay_cli import display, options
from kvrelay_cli.setup import accounts, authority, invitations, places, services, settings_files
from kvrelay_cli.setup.invitations import Invitation
from kvrelay_cli.setup.places import AUTHORITY_FOLDER
from kvrelay_cli.setup.services import Service
from kvrelay_common.network import join_address

_STDOUT = "-"


def _check(nodes: tuple[list[str], ...], out: str, authority_folder: Path) -> None:
    if len(set(map(authority.file_name_of, nodes))) < len(nodes):
        raise click.UsageError("two nodes start with the same name")
    if any("*" in hosts[0] for hosts in nodes):
        raise click.UsageError("a node's first name is the one that is called, so it cannot have a *")
    if out == _STDOUT and (len(nodes) > 1 or sys.stdout.isatty()):
        raise click.UsageError("--out - writes one node's secrets, and only to a pipe or a file")
    if not authority.exists(authority_folder):
        advice = "run this where `kvrelay setup coordinator` founded the cluster, or give --authority"
        raise click.ClickException(f"there is no authority in {authority_folder}: {advice}")


def _deliver(invitation: Invitation, hosts: list[str], out: str) -> str:
    """Writes it for the caller's eyes alone, and returns where to."""
    text = invitation.model_dump_json(indent=1)
    if out == _STDOUT:
        click.echo(text)
        return out
    path = Path(out, f"{authority.file_name_of(hosts)}.invitation")
    places.write(path, f"{text}\n".encode(), 0o600, accounts.sudo_caller())
    return str(path)


@options.command("invite")
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True, type=authority.NODE)
@options.flag("--as", "What they will run.", "server", type=click.Choice(services.SERVERS), default="worker")
@options.flag(
    "--worker-port",
    "Where they will listen. Repeat it for several workers on a machine.",
    "ports",
    type=click.IntRange(1, 65535),
    multiple=True,
    default=[services.WORKER_PORT],
)
@options.flag("--list", "Add workers and hosts to this machine's coordinator.", "enlist", is_flag=True, default=True)
@options.flag("--out", "The folder for the invitations, or - for standard output.", metavar="DIR", default=".")
@options.flag("--authority", "The authority's folder.", "folder", metavar="DIR", default=str(AUTHORITY_FOLDER))
@authority.days
def command(
    nodes: tuple[list[str], ...], server: str, ports: tuple[int, ...], enlist: bool, out: str, folder: str, days: int
) -> None:
    """Write an invitation for each NODE, for its `kvrelay setup --join`. The coordinator takes them without a restart.

    A NODE lists the names and addresses by which others call one machine, as gpu1,10.0.0.1. An invitation holds the
    cluster's secrets. Inviting a node again renews its certificate.

    \b
    Example:
      sudo kvrelay invite gpu1 gpu2
    """
    program = services.this_program()
    coordinators = Service(server="coordinator", program=program).settings_file
    report = []
    with places.plain_errors():
        _check(nodes, out, Path(folder))
        signer, shared = authority.load(Path(folder)), invitations.this_cluster(server)
        for hosts in nodes:
            invitation = Invitation.issue(signer, hosts, days, shared)
            if server == "coordinator":
                invitation.workers = list(settings_files.values_of(server, coordinators)["workers"] or ())
            path = _deliver(invitation, hosts, out)
            report.append((f"on {hosts[0]}", f"sudo kvrelay setup {server} --join {Path(path).name} ..."))
        if enlist and Service(server=server, program=program).takes_requests:
            addresses = [join_address(hosts[0], port) for hosts in nodes for port in ports]
            settings_files.add_workers(coordinators, addresses)
            report.append(("listed", f"{', '.join(addresses)} in {coordinators}"))
    if out != _STDOUT:
        report.append(("then", "delete the invitations here, since they hold the cluster's secrets"))
    click.echo(display.table(report), err=out == _STDOUT)
