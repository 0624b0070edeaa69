"""State saved from one cluster serves in another."""

import asyncio
import json
import queue
import struct
import subprocess
import sys
import zlib

import grpc
import pytest

import kvrelay
from kvrelay import state_file
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from support import Pair, fresh_prompt, other_than


@pytest.mark.parametrize("family", ["llama", "gemma3", "mamba", "qwen35"])
def test_a_file_loads_into_another_cluster(rig, tiny, tmp_path, family):
    source = rig.worker(tiny(family), "both", cache_ram=0 if family == "llama" else 1 << 30, slots=2)
    prompt, path = fresh_prompt(900), tmp_path / "prompt.kvstate"
    saver = rig.coordinator([source]).client
    saver.generate(prompt, max_tokens=1, cache_salt="mine")  # a file from a cache must be as complete as any
    info = saver.save_state(path, prompt, cache_salt="mine")
    assert (info.tokens, info.model, info.cache_salt, info.version) == (prompt, family, "mine", 1)
    assert info.checkpoints == ([] if family == "llama" else [768, 900])

    pair = Pair.start(rig, tiny(family))
    loaded = pair.client.load_state(path)
    assert (loaded.n_tokens, loaded.state_bytes) == (900, info.state_bytes)
    pair.coordinator.wait_idle()
    trace = pair.checked(prompt, cache_salt="mine").trace
    assert (trace.cached_tokens, trace.prefill_evaluated, trace.decode_evaluated) == (900, 0, 0)
    edited = pair.checked(prompt[:800] + other_than(prompt[800]), cache_salt="mine").trace
    assert edited.cached_tokens == (800 if family == "llama" else 768)
    assert pair.checked(prompt).trace.cached_tokens == 0


@pytest.fixture
def saved(pair, tmp_path):
    path = tmp_path / "prompt.kvstate"
    pair.client.save_state(path, fresh_prompt(600))
    return path


def test_an_unfit_cluster_says_what_differs(saved, rig, tiny):
    for config, words in [
        ({"model": tiny(seed=1)}, "differ in weights"),
        ({"model": tiny(), "cache_type_v": "q8_0"}, "differ in type_v: f16 vs q8_0$"),
        ({"model": tiny(), "ctx": 512}, "600 tokens, and a worker takes 1 to 512"),
        ({"model": tiny(), "cache_ram": 100_000}, "raise its --cache-ram"),
    ]:
        with pytest.raises(kvrelay.IncompatibleStateError, match=words):
            rig.coordinator([rig.worker(role="both", **config)]).client.load_state(saved)


def test_a_damaged_file_is_refused(saved, pair):
    good = saved.read_bytes()
    for data, words in [
        (b"", "not a kvrelay state file"),
        (good[:8] + struct.pack("<I", 2) + good[12:], "format version 2"),
        (good[:-9], "cut short"),
        (good[:50_000] + b"?" + good[50_001:], "damaged in the record at byte"),
    ]:
        saved.write_bytes(data)
        with pytest.raises(kvrelay.InvalidRequestError, match=words):
            pair.client.load_state(saved)
    with pytest.raises(kvrelay.InvalidRequestError, match="cannot be read"):
        kvrelay.inspect_state(saved.with_name("missing"))


@pytest.mark.parametrize("part", ["tokens", "frame", "manifest"])
def test_damage_under_good_record_checksums_is_caught_by_the_cluster(saved, pair, part):
    records = list(state_file.records(saved))
    if part == "tokens":
        records[0].header.tokens[300] = other_than(records[0].header.tokens[300])[0]
    elif part == "frame":
        del records[2]
    else:
        manifest = wpb.Manifest.FromString(records[-1].manifest)
        manifest.state.digests[0] = bytes(16)
        records[-1].manifest = manifest.SerializeToString()
    with state_file.writing(saved) as write:
        for record in records:
            write(record)
    with pytest.raises(kvrelay.InvalidRequestError, match="the saved state is damaged"):
        pair.client.load_state(saved)


def test_a_failed_save_keeps_the_old_file(saved, pair):
    before = saved.read_bytes()
    with pytest.raises(kvrelay.ContextLengthError):
        pair.client.save_state(saved, fresh_prompt(5000))
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_the_format_of_version_1_still_opens(tmp_path):
    header, manifest = bytes.fromhex("0a0f0a016d12060a016b12017622020708"), bytes.fromhex("1a040a023005")
    records = b"".join(struct.pack("<II", len(data), zlib.crc32(data)) + data for data in (header, manifest))
    (tmp_path / "old").write_bytes(b"KVRSTATE\x01\0\0\0" + records)
    info = kvrelay.inspect_state(tmp_path / "old")
    assert (info.model, info.fingerprint, info.tokens, info.state_bytes) == ("m", {"k": "v"}, [7, 8], 5)


def test_the_commands_and_the_async_client(pair, tmp_path):
    def state(*args):
        command = [sys.executable, "-m", "kvrelay_cli", "state", *args, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True, input=b"Hello " * 60).stdout)

    path, address = str(tmp_path / "chat.kvstate"), pair.coordinator.address
    info = state("save", path, "-", "--system", "Be brief.", "--grpc", address)
    assert state("inspect", path) == info
    assert state("load", path, "--grpc", address)["n_tokens"] == len(info["tokens"]) > 360

    async def use():
        async with kvrelay.AsyncClient(address) as client:
            await client.save_state(path, "Hello")
            return await client.load_state(path)

    assert asyncio.run(use()).n_tokens == 6


def test_a_stalled_load_holds_up_no_other_request(saved, pair):
    header = next(state_file.records(saved))
    header.header.cache_salt, stalled = "stalled", queue.SimpleQueue()
    stalled.put(pb.LoadStateRequest(record=header))
    with grpc.insecure_channel(pair.coordinator.address) as channel:
        call = InferenceServiceStub(channel).LoadState.future(iter(stalled.get, None))
        pair.coordinator.wait_for(lambda status: status.running, "the load to start")
        pair.checked(list(header.header.tokens), cache_salt="stalled", timeout=20)
        call.cancel()
    stalled.put(None)


def test_a_save_outlives_its_worker(rig, tiny, tmp_path):
    pair, prompt = Pair.start(rig, tiny()), fresh_prompt(1500)
    pair.decode.faults.hold("fatal_token", prompt[1000])
    assert pair.client.save_state(tmp_path / "state", prompt).tokens == prompt
    assert not pair.decode.alive
