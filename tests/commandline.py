"""Runs a command that ends by itself inside the test's process, which is much quicker than starting one."""

from click.testing import CliRunner

from kvrelay_cli.main import cli


def invoke(*args, stdin=None, **env):
    """The exit status, and all that it printed."""
    result = CliRunner().invoke(cli, list(map(str, args)), input=stdin, env=env, catch_exceptions=False)
    return result.exit_code, result.output


def make_certs(folder, *nodes):
    status, output = invoke("certs", "--out", folder, *nodes)
    assert status == 0, output
    return folder
