"""kvrelay setup"""

import dataclasses
import os
import socket
import sys
from pathlib import Path
from typing import Any

import click
import tomlkit

from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_cli import display, options
from kvrelay_cli.options.base import Command
from kvrelay_cli.setup import accounts, authority, invitations, places, services, settings_files
from kvrelay_cli.setup.invitations import Invitation
from kvrelay_cli.setup.places import AUTHORITY_FOLDER, SETTINGS_FOLDER, STATE_FOLDER, Owner
from kvrelay_cli.setup.services import Service
from kvrelay_common.certificates import hosts_of
from kvrelay_common.network import join_address, split_address

_STDIN = "-"
# systemd gives each service empty ones of its own.
_PRIVATE_FOLDERS = ("/tmp", "/var/tmp")


def _has_credentials() -> bool:
    return (SETTINGS_FOLDER / CERT_FILE).exists()


def _own_name() -> str:
    return hosts_of((SETTINGS_FOLDER / CERT_FILE).read_bytes())[0]


def _read_invitation(source: str, server: str) -> Invitation:
    data = sys.stdin.buffer.read() if source == _STDIN else Path(source).read_bytes()
    invitation = Invitation.parse(
        data.decode("utf-8-sig", "replace"), "the input" if source == _STDIN else source, server
    )
    invitation.check_same_cluster()
    return invitation


def _check_way_in(server: str, join: str | None, names: list[str] | None) -> None:
    if names and (join or server != "coordinator"):
        raise click.UsageError("--names is for the first coordinator: other machines have theirs in their invitations")
    needed = [SETTINGS_FOLDER / name for name in invitations.SHARED_FILES[server]]
    founds_a_cluster = server == "coordinator" and not _has_credentials()
    if not (join or founds_a_cluster or (_has_credentials() and all(map(Path.exists, needed)))):
        raise click.UsageError(f"give --join FILE, from `kvrelay invite --as {server}` on the first coordinator")


def _own_invitation(names: list[str] | None, days: int) -> Invitation:
    """The first coordinator's credentials: all new ones, or else a new certificate."""
    hosts = names or list(dict.fromkeys([socket.gethostname(), socket.getfqdn()]))
    if _has_credentials():
        signer, shared = authority.load(AUTHORITY_FOLDER), invitations.this_cluster("coordinator")
    else:
        AUTHORITY_FOLDER.mkdir(0o700, exist_ok=True)
        signer = (authority.load if authority.exists(AUTHORITY_FOLDER) else authority.create)(AUTHORITY_FOLDER)
        shared = invitations.new_cluster(signer)
    return Invitation.issue(signer, hosts, days, shared)


def _draft(service: Service, arguments: tuple[str, ...], invitation: Invitation | None) -> tomlkit.TOMLDocument:
    """The settings that the service has, or else the usual ones, with the command's flags written over them."""
    path = service.settings_file
    settings = settings_files.load(path.read_text("utf-8-sig") if path.exists() else service.first_settings(), path)
    if invitation and invitation.workers and not path.exists():
        settings["workers"] = invitation.workers
    settings_files.set_flags(settings, service.server, arguments)
    return settings


def _check_paths(service: Service, paths: list[Path]) -> None:
    for path in (service.program, *paths):
        accounts.check_readable(service.user, path)
        if service.manager == "systemd" and any(map(path.is_relative_to, _PRIVATE_FOLDERS)):
            raise click.ClickException(f"systemd hides {path} from a service: move it out of the temporary folder")


def _make_folders(service: Service, owner: Owner) -> None:
    SETTINGS_FOLDER.mkdir(0o755, exist_ok=True)
    for folder in (STATE_FOLDER, Path(service.cache_dir or STATE_FOLDER)):
        if not folder.exists():
            folder.mkdir(0o750, parents=True)
            os.chown(folder, *owner)


def _next_steps(service: Service, values: dict[str, Any]) -> list[tuple[str, str]]:
    """Lists a worker with a coordinator on its own machine, and says what the operator needs next."""
    coordinators = Service(server="coordinator", program=service.program).settings_file
    if service.takes_requests and coordinators.exists():
        address = join_address(_own_name(), split_address(service.listen)[1])
        settings_files.add_workers(coordinators, [address])
        return [("listed", f"as {address}, in {coordinators}")]
    if service.server == "lend":
        return [("to borrow", f"give a worker --rpc {join_address(_own_name(), split_address(service.listen)[1])}")]
    if service.server != "coordinator":
        return []
    url = f"https://{join_address(_own_name(), split_address(values['http'])[1])}"
    return [
        ("clients", f"{url}, with {SETTINGS_FOLDER / CA_FILE} and the key in {SETTINGS_FOLDER / places.API_KEY_FILE}"),
        ("more machines", "sudo kvrelay invite NAME..."),
    ]


def _set_up(
    service: Service, arguments: tuple[str, ...], join: str | None, names: list[str] | None, days: int
) -> tuple[Service, list[tuple[str, str]]]:
    """Writes every file, after checking all that can be checked without them. Returns what to tell the operator."""
    _check_way_in(service.server, join, names)
    invitation = _read_invitation(join, service.server) if join else None
    settings = _draft(service, arguments, invitation)
    values = settings_files.values_of_draft(service.server, settings, service.settings_file)
    if service.server == "host" and not values["models_dir"]:
        raise click.UsageError("give --models-dir, a folder of GGUF files")
    paths = list(settings_files.paths_in(service.server, values))
    service = dataclasses.replace(service, listen=values.get("listen", ""), cache_dir=values.get("cache_dir"))
    owner = accounts.ensure(service.user)
    _check_paths(service, [path for path in paths if not (invitation and path.is_relative_to(SETTINGS_FOLDER))])

    _make_folders(service, owner)
    if names or not (invitation or _has_credentials()):
        invitation = _own_invitation(names, days)
    if invitation:
        invitation.install(owner)
    settings_files.check_credentials(values)
    accounts.check_readable(service.user, SETTINGS_FOLDER / KEY_FILE)
    existed = service.settings_file.exists()
    places.write(service.settings_file, settings.as_string().encode(), 0o600, owner)
    service.install()
    report = [("settings", str(service.settings_file)), ("service", str(service.unit_file))]
    if existed and arguments:
        report.append(("to restart", f"{service.restart_hint}, if its log asks for that"))
    return service, [*report, *_next_steps(service, values)]


@click.command("setup", cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("server", type=click.Choice(services.SERVERS))
@click.argument("arguments", metavar="[ITS FLAGS]...", nargs=-1, type=click.UNPROCESSED)
@options.flag("--join", "An invitation from `kvrelay invite`, or - for standard input. It is deleted.", metavar="FILE")
@options.flag(
    "--names",
    "The names and addresses by which others call the first coordinator. By default, its host name. Giving them "
    "again renews its certificate.",
    type=authority.NODE,
)
@authority.days
@options.flag(
    "--instance",
    "Tells apart several servers of one kind on this machine. Each needs its own ports.",
    type=options.Parsed("name", services.instance_name),
)
@options.flag("--manager", "What runs it.", type=click.Choice(services.MANAGERS), default=services.DEFAULT_MANAGER)
@options.flag("--user", "Whom it runs as. By default a new user, kvrelay; under launchd, you.")
@options.flag("--start", "Start the service, now and at each boot.", is_flag=True, default=True)
def command(
    server: str,
    arguments: tuple[str, ...],
    join: str | None,
    names: list[str] | None,
    days: int,
    instance: str | None,
    manager: str,
    user: str | None,
    start: bool,
) -> None:
    """Make a server a secured service of this machine. The server's own flags go into its settings.

    The first coordinator founds a cluster, and every other machine joins with an invitation. Run again, it keeps what
    it is not given anew.

    \b
    Examples:
      sudo kvrelay setup coordinator
      sudo kvrelay setup worker --join gpu1.invitation --role prefill --model /models/big.gguf
      sudo kvrelay setup host --join gpu2.invitation --models-dir /models
    """
    if os.geteuid():
        raise click.ClickException(f"it writes {SETTINGS_FOLDER} and a service, so it needs sudo")
    os.umask(0o022)  # a stricter one would keep the service's user from its own folder
    user = user or accounts.default_user(manager)
    service = Service(server=server, program=services.this_program(), manager=manager, user=user, instance=instance)
    with places.plain_errors():
        service, report = _set_up(service, arguments, join, names, days)
        click.echo(display.table([*report, ("log", service.log_hint)]))
        if start:
            try:
                service.start()
            except click.ClickException as error:
                raise click.ClickException(f"all is written, but the service did not start: {error.message}") from None
        if join and join != _STDIN and os.path.isfile(join):
            os.remove(join)
