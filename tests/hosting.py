"""A real host, and a caller that attends it as a coordinator does."""

import queue
import shutil
import threading
from contextlib import suppress

import grpc
import psutil

from kvrelay._child import flags
from kvrelay._credentials import Credentials
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1.host_pb2_grpc import HostServiceStub
from kvrelay_chaos.rig import Node, wait_until


class HostNode(Node):
    _address_flag = "listen"

    def __init__(self, folder, models_dir, name="host", **options):
        super().__init__(name, folder, {"id": name, "listen": "127.0.0.1:0", "models_dir": models_dir, **options})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _command(self):
        return ["kvrelay_cli", "host", "--supervised", *flags(self.options)]

    def loads(self, name):
        """How often it has begun to load the model."""
        return self.log().count(f": loading {name}\n")

    def descendants(self):
        return psutil.Process(self.child.process.pid).children(recursive=True)

    def listener_on(self, port):
        return next(
            process
            for process in psutil.Process(self.child.process.pid).children()
            if any(each.laddr.port == port for each in process.net_connections())
        )


class Attendant:
    """Keeps a host's reports, and says what it wants."""

    def __init__(self, address, **credentials):
        self._channel = Credentials(**credentials).open(grpc, address, [("grpc.enable_http_proxy", 0)])
        self.stub, self._requests = HostServiceStub(self._channel), queue.SimpleQueue()
        self._call = self.stub.Attend(iter(self._requests.get, None))
        self.reports = [next(self._call)]
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._requests.put(None)
        self._channel.close()

    def _read(self):
        with suppress(grpc.RpcError):
            for report in self._call:
                self.reports.append(report)

    @property
    def models(self):
        return {model.name: model for model in self.reports[-1].models}

    def want(self, *names):
        wants = [hpb.Want(model=name, need=hpb.Want.NEED_WAITING) for name in names]
        self._requests.put(hpb.AttendRequest(wants=wants))

    def until(self, name, check, what="a model's state"):
        """The model's description, once `check` is true of it."""

        def look():
            model = self.models.get(name)
            return model if model and check(model) else None

        return wait_until(look, what, 60)

    def until_loaded(self, name):
        return self.until(name, lambda model: model.status == "loaded", f"{name} to load")


def put(source, target):
    """Copies a file into a host's folder as an operator should: under a hidden name, and then by rename."""
    shutil.copyfile(source, hidden := target.with_name(".incoming"))
    hidden.replace(target)
