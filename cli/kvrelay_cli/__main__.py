"""Lets the supervisor start servers with its own interpreter."""

from kvrelay_cli.main import main

main()
