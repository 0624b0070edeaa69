"""The user that a service runs as."""

import grp
import os
import pwd
import subprocess
from contextlib import suppress
from pathlib import Path

import click

from kvrelay._credentials import KEY_FILE
from kvrelay_cli.setup.places import SETTINGS_FOLDER, STATE_FOLDER, Owner
from kvrelay_cli.setup.services import DEFAULT_USER, run

# ROCm and Vulkan open their devices through these.
_GPU_GROUPS = ("video", "render")


def default_user(manager: str) -> str:
    """The user of this machine's other services, or else a new one. macOS has no one command that makes a user, so
    there it is the caller.
    """
    with suppress(OSError, KeyError):
        if (owner := (SETTINGS_FOLDER / KEY_FILE).owner()) != "root":
            return owner
    if manager == "systemd":
        return DEFAULT_USER
    if not (user := os.environ.get("SUDO_USER")):
        raise click.UsageError("give --user, for the service to run as")
    return user


def sudo_caller() -> Owner | None:
    """Who ran `sudo`, if this runs under it."""
    if os.geteuid() or "SUDO_UID" not in os.environ:
        return None
    return Owner(int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", -1)))


def ensure(user: str) -> Owner:
    """Makes kvrelay's own user if it is missing. Any other must exist."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        if user != DEFAULT_USER:
            raise click.ClickException(f"there is no user {user}") from None
        groups = ",".join(group.gr_name for group in grp.getgrall() if group.gr_name in _GPU_GROUPS)
        run("useradd", "--system", "--user-group", "--home-dir", str(STATE_FOLDER), "--groups", groups, user)
        account = pwd.getpwnam(user)
    return Owner(account.pw_uid, account.pw_gid)


def check_readable(user: str, path: Path) -> None:
    """Refuses a path that the user cannot read, such as one in another user's home."""
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(user, account.pw_gid)
    if subprocess.run(["test", "-r", path], user=user, group=account.pw_gid, extra_groups=groups).returncode:
        raise click.ClickException(f"the service's user, {user}, cannot read {path}: move it, or give --user")
