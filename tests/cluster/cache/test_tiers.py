"""The cache's limits and order of eviction, and what bad files and a failing disk cost."""

import asyncio
import errno
import shutil
import threading

import numpy as np
import pytest

from kvrelay_chaos.rig import wait_until
from kvrelay_common.pages import Chain
from kvrelay_worker.state import files
from kvrelay_worker.state.cache import Cache, Staging
from kvrelay_worker.state.disk import Disk
from kvrelay_worker.state.matching import Reuse
from kvrelay_worker.state.sections import PAGE, Section
from support import Pair, fresh_prompt, reasons, worker_status

DENSE = Reuse(needs_checkpoint=False, exact=False, windowed=False)
PAGE_BYTES = 100_000


def chain(first):
    return Chain(b"F", "", [first, *range(2000)])


def store(cache, tokens, n_pages, staging=None):
    for index in range(n_pages):
        cache.put(Section.of(PAGE, tokens, 256 * (index + 1), np.full(PAGE_BYTES, index, np.uint8)), staging)


def pages(cache, tokens):
    return cache.match(tokens, 2000, DENSE).n_tokens // 256


def room_for(n_pages):
    return n_pages * (PAGE_BYTES + 8000)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_the_least_recently_used_leaf_goes_first(tier, tmp_path):
    cache = Cache(room_for(6)) if tier == "ram" else Cache(0, Disk(tmp_path, "both", room_for(6)))
    a, b, c = chain(1), chain(2), chain(3)
    store(cache, a, 3)
    store(cache, b, 3)
    assert pages(cache, a) == 3
    store(cache, c, 2)
    assert [pages(cache, tokens) for tokens in (b, c, a)] == [1, 2, 3]
    store(cache, b, 7)  # longer than the whole cache
    assert [pages(cache, tokens) for tokens in (a, b, c)] == [0, 6, 0]
    cache.close(30)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.kvc")) <= room_for(6)


def test_staged_pages_count_but_do_not_serve():
    cache, staging, dropped = Cache(room_for(4)), Staging(), Staging()
    store(cache, chain(1), 7, dropped)
    assert (pages(cache, chain(1)), room_for(3) < cache.ram_bytes <= room_for(4)) == (0, True)
    cache.settle(dropped, publish=False)
    cache.settle(dropped, publish=True)
    assert (pages(cache, chain(1)), cache.ram_bytes) == (0, 0)
    store(cache, chain(1), 2, staging)
    cache.settle(staging, publish=True)
    assert pages(cache, chain(1)) == 2


def test_ram_wins_an_equal_match_and_eviction_reaches_the_disk(tmp_path):
    cache = Cache(room_for(2), Disk(tmp_path, "both", room_for(9)))
    store(cache, chain(1), 4)
    cache.close(30)
    for path in tmp_path.rglob("*.kvc"):
        path.unlink()

    async def read(headers):
        return [int(section.data[0]) async for section in cache.read(headers)]

    headers = cache.match(chain(1), 2000, DENSE).headers
    assert (len(headers), asyncio.run(read(headers[:2]))) == (4, [0, 1])
    cache.evict([headers[1].key])
    assert pages(cache, chain(1)) == 1


def test_a_full_disk_costs_only_caching(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = Cache(room_for(3), Disk(tmp_path, "both", room_for(9)))
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", full)
        store(cache, chain(1), 3)
        wait_until(lambda: not cache.disk_bytes, "the failed writes")
        assert pages(cache, chain(1)) == 3
    store(cache, chain(2), 3)
    cache.close(30)
    assert {path.suffix for path in (tmp_path / "both-0").iterdir()} == {"", files.SUFFIX}
    assert (cache.disk_bytes > 3 * PAGE_BYTES, caplog.text.count("No space left")) == (True, 1)


EMPTYINGS = {
    "the_whole_folder": shutil.rmtree,
    "its_contents": lambda root: shutil.rmtree(root / "both-0"),
    "every_file": lambda root: [path.unlink() for path in (root / "both-0").iterdir()],
    "the_cache_files": lambda root: [path.unlink() for path in root.rglob("*.kvc")],
}


@pytest.mark.parametrize("emptying", EMPTYINGS)
def test_an_emptied_folder_fills_again(tmp_path, emptying):
    root = tmp_path / "cache"
    cache = Cache(room_for(20), disk := Disk(root, "both", room_for(20)))
    store(cache, chain(1), 3)
    wait_until(lambda: len(list(root.rglob("*.kvc"))) == 3, "the writes")
    EMPTYINGS[emptying](root)
    stored = threading.Event()
    disk._chores.put(stored.wait)  # so that the sweep for deleted files comes after all of these
    store(cache, chain(1), 4)
    store(cache, chain(2), 2)
    stored.set()
    wait_until(lambda: len(list(root.rglob("*.kvc"))) == 6, "the new pages and the old ones that were used again")
    cache.close(30)
    shutil.copytree(root, tmp_path / "copy")
    restarted = Cache(0, Disk(tmp_path / "copy", "both", room_for(20)))
    assert [pages(restarted, chain(1)), pages(restarted, chain(2))] == [4, 2]
    assert restarted.disk_bytes == cache.disk_bytes
    Disk(root, "both", room_for(20))
    assert (root / "both-1").exists()  # the first worker has locked its part again


def test_the_format_of_version_1_still_opens(tmp_path):
    section = Section.of(PAGE, Chain(b"F", "", [7, 8]), 2, np.frombuffer(b"state", np.uint8))
    path = tmp_path / files.name_of(section.header)
    path.write_bytes(
        bytes.fromhex(
            "4b56524341434845010000000100000002000000020000000500000000000000080abcd97b9f0186"
            "6b3bd3a88b0e5cc8542a1d6b133a93a2b22779029c14f780ccb356a16ce4d54a899465fe1ae32812"
            "0700000008000000e6d1db8e94293d767374617465"
        )
    )
    stored = files.read(path)
    assert (stored.header, stored.data.tobytes()) == (section.header, b"state")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut_short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "foreign": lambda path: path.write_bytes(b"something else entirely" * 99),
    "other_version": lambda path: flip(path, 9),
    "header": lambda path: flip(path, 100),
    "data": lambda path: flip(path, -100),
    "half_written": lambda path: path.rename(path.with_suffix(files.UNFINISHED_SUFFIX)),
}


def test_a_bad_file_is_a_miss(rig, tiny, tmp_path):
    worker = rig.worker(tiny(), "both", cache_dir=str(tmp_path / "cache"), cache_ram=0)
    pair = Pair(tiny(), worker, worker, rig.coordinator())
    folder, prompts, victims = tmp_path / "cache" / "both-0", {}, {}
    for kind in (*DAMAGE, "deleted_while_running"):
        prompts[kind] = fresh_prompt(700)
        pair.checked(prompts[kind], max_tokens=1, cache_salt=kind)

        def second_page():
            found = [path for path in folder.glob("*.kvc") if files.read_header(path).n_tokens == 512]
            return set(found) - set(victims.values())

        (victims[kind],) = wait_until(second_page, "the write")
    (folder / "notes.txt").write_text("not ours")
    worker.drain()
    for kind, damage in DAMAGE.items():
        damage(victims[kind])
    worker.start()
    pair.coordinator.wait_for(lambda status: status.workers[0].healthy and not status.workers[0].evaluated_tokens, "it")
    victims["deleted_while_running"].unlink()

    for kind, prompt in prompts.items():
        answer = pair.checked(prompt, cache_salt=kind)
        found_late = kind in ("data", "deleted_while_running")
        assert (answer.trace.cached_tokens, reasons(answer)) == ((0, ["cache_damaged"]) if found_late else (256, []))
        assert pair.checked(prompt, cache_salt=kind).trace.cached_tokens == 700
    assert (folder / "notes.txt").exists()
    wait_until(lambda: not list(folder.glob(f"*{files.UNFINISHED_SUFFIX}")), "no file to be unfinished")


def test_another_models_files_are_a_miss(rig, tiny, tmp_path):
    prompt = fresh_prompt(600)
    for model, cached in ((tiny(), 0), (tiny(seed=1), 0), (tiny(), 600)):
        worker = rig.worker(model, "both", cache_dir=str(tmp_path / "cache"))
        pair = Pair(model, worker, worker, rig.coordinator([worker]))
        assert pair.checked(prompt).trace.cached_tokens == cached
        pair.coordinator.wait_idle()
        worker.drain()


def test_both_tiers_stay_within_their_limits_at_ten_times_the_traffic(rig, tiny, tmp_path):
    limit = 1 << 20
    pair = Pair.start(rig, tiny("qwen35"), cache_ram=limit, cache_disk=2 * limit, cache_dir=str(tmp_path / "cache"))
    moved = 0
    while moved < 20 * limit:
        moved += pair.client.generate(fresh_prompt(1500), max_tokens=2).trace.state_bytes
        for worker in pair.client.status().workers:
            assert (worker.cache_bytes <= limit, worker.disk_cache_bytes <= 2 * limit) == (True, True)
    assert worker_status(pair.coordinator, pair.decode).cache_bytes > limit / 2
    for node in (pair.prefill, pair.decode):
        node.drain()
        assert limit < sum(path.stat().st_size for path in (tmp_path / "cache" / node.name).iterdir()) <= 2 * limit


@pytest.mark.parametrize("fault", ["flipped_bit", "forged_section", "frozen"])
def test_a_failed_pull_is_named_and_the_prompt_computed(rig, tiny, fault):
    pair = Pair.start(rig, tiny(), coordinator={"worker_timeout": 60})
    holder = rig.worker(tiny(), "decode")
    prompt = fresh_prompt(900)
    Pair(tiny(), holder, holder, rig.coordinator([holder])).checked(prompt)
    # With its slots all taken the holder can only be a source.
    holder.faults.hold("slow", 0.2)
    with rig.coordinators[-1].client.stream(fresh_prompt(5), n=8, ignore_eos=True) as crowd:
        next(crowd)
        pair.coordinator = rig.coordinator(route="remote", worker_timeout=60)
        pair.coordinator.wait_for(lambda status: [w.slots_busy for w in status.workers if w.healthy] == [0, 0, 8], "it")
        holder.faults.arm(fault, section=1)
        freeze = holder.freeze if fault == "frozen" else lambda: None
        freeze()
        answer = pair.checked(prompt)
        holder.thaw()
    assert (reasons(answer), answer.trace.prefill_evaluated) == (["pull_failed"], 900)
