"""kvrelay export"""

from importlib import resources
from pathlib import Path

import click

from kvrelay_cli import options
from kvrelay_cli.setup import places, services
from kvrelay_cli.setup.services import Service


def _files() -> dict[str, str]:
    files = {"dashboard.json": resources.files("kvrelay_cli.setup").joinpath("files/dashboard.json").read_text("utf-8")}
    for server in services.SERVERS:
        for manager in services.MANAGERS:
            service = Service(server=server, program=services.this_program(), manager=manager)
            files[service.unit_file.name] = service.unit()
            files[service.settings_file.name] = service.first_settings()
    return files


@options.command("export")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@options.flag("--overwrite", "Replace files that differ.", is_flag=True)
def command(folder: Path, overwrite: bool) -> None:
    """Write the Grafana dashboard into FOLDER, and the units and settings that `kvrelay setup` starts from."""
    files = {folder / name: text.encode() for name, text in sorted(_files().items())}
    with places.plain_errors():
        for path, data in files.items():
            if not overwrite and path.exists() and path.read_bytes() != data:
                raise click.ClickException(f"{path} is there already, and differs: --overwrite replaces it")
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in files.items():
            places.write(path, data, 0o644)
            click.echo(path)
