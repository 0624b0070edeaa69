"""Measures a worker on lenders, under mutual TLS, beside llama-server on as many of llama.cpp's own RPC servers."""

import asyncio
import itertools
import random
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import wait_until
from kvrelay_cli.bench.samples import summarize
from kvrelay_cli.bench.servers import CONTEXT_TOKENS, FREE_PORT, Figures, Setup, cluster, llama_server
from kvrelay_cli.bench.target import BenchError, Target, open_session
from kvrelay_cli.bench.workloads import Shape, words
from kvrelay_cli.sharing import share_machine
from kvrelay_cli.supervisor import Server
from kvrelay_common import certificates
from kvrelay_common.network import bind

_LENDERS = 2
_SHORT_TOKENS = 16
# Its name has changed between versions of llama.cpp.
_RPC_SERVERS = ("ggml-rpc-server", "rpc-server")


def _write_certificates(folder: Path) -> Path:
    authority = certificates.new_authority()
    node = certificates.issue(authority, ["localhost"], days=1)
    for name, pem in ((CA_FILE, authority.cert_pem), (CERT_FILE, node.cert_pem), (KEY_FILE, node.key_pem)):
        (folder / name).write_bytes(pem)
    return folder


def _delayed(stack: ExitStack, address: str, delay_s: float) -> str:
    if not delay_s:
        return address
    proxy = stack.enter_context(Proxy(address))
    proxy.delay(delay_s)
    return proxy.address


def _start_kvrelay(stack: ExitStack, setup: Setup, ctx: int) -> Target:
    tls_dir = _write_certificates(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    common = {"listen": FREE_PORT, "tls_dir": tls_dir, "cache_disk": 0, "log_level": "warning"}
    lenders = []
    for share in share_machine(_LENDERS, {}):
        lenders.append(Server("lender", "lend", common | {"threads": share["threads"], "device": share.get("device")}))
        stack.callback(lenders[-1].child.stop)
    addresses = [_delayed(stack, lender.learn_addresses()["listen"], setup.delay_s) for lender in lenders]
    worker = {
        "rpc": addresses,
        "device": [f"RPC{index}" for index in range(_LENDERS)],
        "tensor_split": [1] * _LENDERS,
        "gpu_layers": "all",
        "ctx": ctx,
        "slots": setup.shape.clients,
        "tls_dir": tls_dir,
    }
    running = stack.enter_context(cluster(setup.model, {"both": worker}, tls_dir=tls_dir))
    target = Target("kvrelay", [running.url])
    target.trust(running.credentials)
    return target


def _start_rpc_server(stack: ExitStack, program: Path, flags: list[object]) -> str:
    with bind(FREE_PORT) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, [program, "--host", "127.0.0.1", "--port", port, *flags]))
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)

    def listens() -> bool:
        if process.poll() is not None:
            raise BenchError(f"this did not start: {' '.join(command)}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens, program.name)
    return f"127.0.0.1:{port}"


def _start_peer(stack: ExitStack, setup: Setup, peer: Path, ctx: int) -> Target:
    if not (programs := [path for name in _RPC_SERVERS if (path := peer.with_name(name)).exists()]):
        raise BenchError(f"{peer.parent} has no {_RPC_SERVERS[0]}: build llama.cpp with -DGGML_RPC=ON")
    addresses = []
    for share in share_machine(_LENDERS, {}):
        flags = ["-t", share["threads"], *(["-d", ",".join(share["device"])] if "device" in share else [])]
        addresses.append(_delayed(stack, _start_rpc_server(stack, programs[0], flags), setup.delay_s))
    line: list[object] = ["--rpc", ",".join(addresses), "-dev", ",".join(f"RPC{index}" for index in range(_LENDERS))]
    line += ["-ts", ",".join("1" * _LENDERS), "-ngl", "all", "-t", 1, "-c", ctx, "-np", setup.shape.clients, "-kvu"]
    return Target("llama", [stack.enter_context(llama_server(peer, setup.model, line))[0]])


async def _measure(target: Target, shape: Shape, seed: int) -> dict[str, float]:
    """One long prompt and its answer alone, and then a short prompt for each client at once."""
    rng, n_tokens = random.Random(seed), shape.output_tokens[0]
    async with open_session() as session:
        alone = await target.ask(session, n_tokens, prompt=words(rng, shape.prompt_tokens))
        prompts = [words(rng, _SHORT_TOKENS) for _ in range(shape.clients)]
        together = await asyncio.gather(*(target.ask(session, n_tokens, prompt=prompt) for prompt in prompts))
    return {
        "prefill": alone.prompt_tokens / alone.first_token_s,
        "decode": summarize([alone])["stream_tokens_per_s"],
        "streams": summarize(together)["tokens_per_s"],
    }


def lending(setup: Setup) -> Figures:
    """Tokens per second of a prefill, of one stream and of --clients streams, with half the layers on each lender."""
    shape = setup.shape
    ctx = max(CONTEXT_TOKENS, 2 * (shape.prompt_tokens + shape.clients * (_SHORT_TOKENS + shape.output_tokens[0])))
    with ExitStack() as stack:
        targets = [_start_kvrelay(stack, setup, ctx)]
        if setup.llama_server:
            targets.append(_start_peer(stack, setup, setup.llama_server, ctx))
        for target in targets:
            uvloop.run(_measure(target, Shape(_SHORT_TOKENS, (4, 4), shape.clients), seed=-1))
        for seed in itertools.count(2):
            speeds = {target.name: uvloop.run(_measure(target, shape, seed)) for target in targets}
            figures = {}
            for work, ours in speeds["kvrelay"].items():
                figures[f"{work}_tokens_per_s"] = ours
                if peer := speeds.get("llama"):
                    figures |= {f"llama_{work}_tokens_per_s": peer[work], f"{work}_ratio": ours / peer[work]}
            yield figures
            targets.reverse()
