"""What a server's log leaves out."""

import subprocess
import sys

# The race behind the first message is too rare to provoke, so both are given to gRPC's own logger.
SERVER = """
from grpc._cython.cygrpc import _LOGGER
from kvrelay_common.logs import start_logging

start_logging("info", "node")
_LOGGER.error("ExecuteBatchError raised in core by servicer method [/a/left]")
_LOGGER.error("Unexpected [ValueError] raised by servicer method [/a/broken]")
"""


def test_a_caller_that_leaves_as_its_call_ends_is_no_error_but_a_broken_handler_is():
    log = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True, check=True).stderr
    (line,) = log.splitlines()
    assert line.endswith("ERROR node: Unexpected [ValueError] raised by servicer method [/a/broken]")
