"""The harness's own entry point for a worker: the real one, around an engine and an encoder that obey a switchboard.

usage: python -m kvrelay_chaos.faulty_worker SWITCHBOARD_FOLDER CONFIG_JSON
"""

import functools
import json
import sys
from pathlib import Path

from kvrelay_chaos import sabotage
from kvrelay_chaos.engine_faults import FaultyEngine
from kvrelay_chaos.frame_faults import FaultyEncoder
from kvrelay_chaos.switchboard import Switchboard
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.reloading import Reloader
from kvrelay_common.security import Security
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.server import serve
from kvrelay_worker.startup.assembly import Parts


def main(folder: str, config_json: str) -> None:
    switchboard, values = Switchboard(Path(folder)), json.loads(config_json)
    security, etcd = Security.take(values), EtcdConfig.take(values)
    level, log_format = values.pop("log_level", "info"), values.pop("log_format", "text")
    config = WorkerConfig(security=security, etcd=etcd, **values)
    if defence := switchboard.held("sabotage"):
        sabotage.DEFENCES[defence]()
    parts = Parts(functools.partial(FaultyEngine, switchboard), functools.partial(FaultyEncoder, switchboard))
    start_logging(level, config.id or config.role, log_format)
    reloader = Reloader()
    reloader.add(lambda: security.files, security.read_again)
    try:
        run_server(reloader.around(lambda stop, announce: serve(config, stop, announce, parts)), supervised=True)
    except ModelError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
