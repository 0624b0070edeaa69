"""kvrelay lend"""

from typing import Any

from kvrelay_cli import options
from kvrelay_cli.options import security
from kvrelay_cli.options.reloading import reloader_for
from kvrelay_common.cores import usable_cores
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.security import Security
from kvrelay_worker.config.lender import LenderConfig


@options.command("lend")
@options.flags_of(LenderConfig)
@security.node
@options.server
def command(log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Offer this machine's GPUs, or its RAM and cores, to a worker on another.

    \b
    Example:
      kvrelay lend --listen 10.0.0.3:50052 --tls-dir certs/10.0.0.3
      kvrelay worker --model big.gguf --rpc 10.0.0.3:50052 --listen 10.0.0.2:50061 --tls-dir certs/10.0.0.2
    """
    from kvrelay_worker.lending.lender.server import serve

    values |= {"security": Security.take(values)}
    config = LenderConfig(**{"threads": usable_cores(), **options.given(values)})
    start_logging(log_level, "lender", log_format)
    reloader = reloader_for(config.security)
    run_server(
        reloader.around(lambda stop, announce: serve(config, stop, announce, log_level, log_format)),
        supervised=supervised,
    )
