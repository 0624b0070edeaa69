"""A worker whose layers lie on two lenders, under TLS and a token, works like any other and shows its group."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest

from commandline import invoke
from kvrelay._child import flags
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import wait_until
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, reasons, worker_status

# Of one micro-batch, as it passes from one lender to the next.
ACTIVATION_BYTES = 256 * 64 * 4


@pytest.fixture(scope="module")
def group(module_lend, module_rig, layered, credentials):
    plain = module_rig.worker(layered, "both", ctx=4096, **credentials)
    lenders = [module_lend(**credentials) for _ in range(2)]
    with Proxy(lenders[1].address) as link:
        own = {"rpc": [lenders[0].address, link.address], "rpc_timeout": 60, "metrics": "127.0.0.1:0"}
        pooled = module_rig.worker(layered, "both", ctx=4096, tensor_split=[1, 1], **own, **credentials)
        coordinator = module_rig.coordinator(http="127.0.0.1:0", **credentials)
        coordinator.wait_ready()
        yield SimpleNamespace(
            plain=plain, pooled=pooled, lenders=lenders, link=link, coordinator=coordinator, client=coordinator.client
        )
        coordinator.wait_idle()
        assert "Traceback" not in pooled.log(), pooled.log()


def settled(group):
    """The lenders' counts, once two pulses have passed with no command."""
    seen = []

    def look():
        lenders = worker_status(group.coordinator, group.pooled).lenders
        if not seen or [each.round_trip_s for each in lenders] != [each.round_trip_s for each in seen[-1]]:
            seen.append(lenders)
        return len(seen) > 2 and len({tuple(each.sent_bytes for each in one) for one in seen[-3:]}) == 1

    wait_until(look, "steady counts")
    return seen[-1]


def get(group, address, path):
    node = group.pooled.options
    context = ssl.create_default_context(cafile=f"{node['tls_dir']}/ca.crt")
    context.load_cert_chain(f"{node['tls_dir']}/tls.crt", f"{node['tls_dir']}/tls.key")
    headers = {"authorization": "Bearer token-5d20e6"}
    return httpx.get(f"https://{address}{path}", verify=context, headers=headers, trust_env=False).raise_for_status()


@pytest.mark.parametrize("sender, receiver", [("plain", "pooled"), ("pooled", "plain")])
def test_a_handoff_in_or_out_has_the_logits_of_an_unsplit_run(group, layered, sender, receiver):
    prompt, names = fresh_prompt(700), (getattr(group, sender).name, getattr(group, receiver).name)
    answer = group.client.generate(prompt, prefill_worker=names[0], decode_worker=names[1], **CHECKED)
    trace = answer.trace
    assert (trace.route, trace.prefill_evaluated, trace.decode_evaluated, reasons(answer)) == ("remote", 700, 0, [])
    assert drift(layered, prompt, answer) < TOLERANCE


@pytest.mark.optin
@pytest.mark.parametrize("family", ["gemma3", "qwen35", "mamba"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_checkpoints_too(lend, rig, tiny, family, role):
    pair = Pair.start(rig, tiny(family), **{role: {"rpc": [lend().address, lend().address]}})
    for n_prompt in (1, 257, 1100):
        trace = pair.checked(fresh_prompt(n_prompt)).trace
        assert (trace.route, trace.prefill_evaluated, trace.decode_evaluated) == ("remote", n_prompt, 0)


def test_a_page_is_cached_in_one_round_trip_for_each_lender(group, layered):
    prompt, here = fresh_prompt(1024), {"decode_worker": group.pooled.name}
    group.client.generate(fresh_prompt(1024), max_tokens=1, **here)  # llama.cpp asks once about each new shape
    before = settled(group)
    group.client.generate(prompt, max_tokens=1, **here)
    # Four passes and four pages. Tensor by tensor, the pages alone would take 32 or more.
    trips = [now.round_trips - then.round_trips for then, now in zip(before, settled(group), strict=True)]
    assert 4 < min(trips) <= max(trips) <= 10

    prompt += fresh_prompt(5)
    answer = group.client.generate(prompt, **here, **CHECKED)
    assert (answer.trace.cached_tokens, answer.trace.decode_evaluated) == (1024, 5)
    assert drift(layered, prompt, answer) < TOLERANCE


def test_the_first_lender_does_not_wait_for_the_second_during_a_prefill(group):
    def ask():
        return group.client.generate(fresh_prompt(1024), max_tokens=1, decode_worker=group.pooled.name)

    def has_run_ahead(status):
        return status.workers[1].lenders[0].received_bytes - before_bytes >= 2 * ACTIVATION_BYTES

    ask()
    before_bytes = settled(group)[0].received_bytes
    with ThreadPoolExecutor() as pool:
        group.link.partition("down")
        try:
            answer = pool.submit(ask)
            group.coordinator.wait_for(has_run_ahead, "a second pass on the first lender")
        finally:
            group.link.heal()
        assert len(answer.result().tokens) == 1


def test_cells_that_lie_among_other_streams_are_not_exported(group, layered):
    def scattered():
        lines = get(group, group.pooled.options["metrics"], "/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("kvrelay_worker_scattered_answers"))

    before, prompts = scattered(), [fresh_prompt(4) for _ in range(2)]
    options = {**CHECKED, "max_tokens": 150, "logprobs": 5, "decode_worker": group.pooled.name}
    group.pooled.faults.hold("slow", 0.05)
    streams = [group.client.stream(prompt, **options) for prompt in prompts]
    for stream in streams:
        next(stream)
    group.pooled.faults.heal()
    for prompt, stream in zip(prompts, streams, strict=True):
        assert drift(layered, prompt, stream.result()) < 10 * TOLERANCE
    wait_until(lambda: scattered() == before + 2, "two answers that are not cached")


def test_llama_cpps_own_ports_face_only_this_host_and_the_workers_is_closed(group):
    def ports(node):
        children = psutil.Process(node.child.process.pid).children(recursive=True)
        return [each.laddr for child in children for each in child.net_connections() if each.status == "LISTEN"]

    assert [[port.ip for port in ports(lender)] for lender in group.lenders] == [["127.0.0.1"]] * 2
    assert ports(group.pooled) == []
    own = [each for each in psutil.Process(group.pooled.child.process.pid).net_connections() if each.status == "LISTEN"]
    announced = {int(group.pooled.options[flag].rpartition(":")[2]) for flag in ("listen", "metrics")}
    assert {each.laddr.port for each in own} == announced


def test_status_verify_the_page_and_the_metrics_show_the_group(group, layered, credentials):
    addresses, reach = group.pooled.options["rpc"], [f"--grpc={group.coordinator.address}", *flags(credentials)]
    for command in (["status"], ["verify", "--max-tokens=4", "--prompt=the tide", "--no-pairs"]):
        status, output = invoke(*command, *reach)
        assert status == 0, output
        rows = [line.split()[:4] for line in output.splitlines() if line.startswith(tuple(addresses))]
        assert rows == [[address, "both-1", "ready", f"RPC{n}=CPU"] for n, address in enumerate(addresses)]
    report = json.loads(invoke("verify", "--max-tokens=4", "--prompt=the tide", "--no-pairs", "--json", *reach)[1])
    assert [lender["address"] for lender in report["lenders"]["both-1"]] == addresses

    front = group.coordinator.options["http"]
    shown = [worker["lenders"] for worker in get(group, front, "/live/state").json()["workers"]]
    assert [[lender["address"] for lender in lenders] for lenders in shown] == [[], addresses]
    assert f'kvrelay_lender_ready{{lender="{addresses[1]}",worker="both-1"}} 1.0' in get(group, front, "/metrics").text
    own = get(group, group.pooled.options["metrics"], "/metrics").text
    assert f'kvrelay_worker_lender_ready{{lender="{addresses[0]}"}} 1.0' in own


def test_a_second_worker_is_told_who_has_taken_the_lender(group, module_rig, layered, credentials):
    late = module_rig.worker(layered, "decode", rpc=[group.lenders[0].address], **credentials)
    assert late.child.process.wait(60) == 1
    assert f"cannot use the lender {group.lenders[0].address}: it is taken by the worker both-1" in late.log()
    assert [lender.state for lender in worker_status(group.coordinator, group.pooled).lenders] == ["ready"] * 2
