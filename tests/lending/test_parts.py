"""The weights cache, the guessing of reads, and the counting of runs."""

import os
import struct

import pytest
from blake3 import blake3

from kvrelay_common.pages import Position
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.lending.borrower.read_ahead import ReadAhead
from kvrelay_worker.lending.commands import GET_PLACE
from kvrelay_worker.lending.lender.store import WeightStore
from support import weights_of

PIECES = [bytes([n]) * 100 for n in range(4)]
DIGESTS = [blake3(piece).digest() for piece in PIECES]


def held(folder):
    store = WeightStore(folder, 1000)
    return [n for n, digest in enumerate(DIGESTS) if store.get(digest) == PIECES[n]]


@pytest.mark.parametrize("damage", [b"", PIECES[0][:50], PIECES[1]])
def test_a_damaged_piece_is_dropped_and_never_served(tmp_path, damage):
    WeightStore(tmp_path, 1000).put(DIGESTS[0], PIECES[0])
    assert held(tmp_path) == [0]
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage)
    assert WeightStore(tmp_path, 1000).get(DIGESTS[0]) is None
    assert not file.exists()


def test_a_full_cache_drops_the_oldest_pieces_but_none_of_this_loan(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(1000))
    first = WeightStore(tmp_path, 200)
    for n in range(3):
        first.put(DIGESTS[n], PIECES[n])
    assert held(tmp_path) == [0, 1]
    os.utime(tmp_path / f"{DIGESTS[1].hex()}.weights", (0, 0))
    WeightStore(tmp_path, 200).put(DIGESTS[3], PIECES[3])
    assert held(tmp_path) == [0, 3]
    assert (tmp_path / "notes.txt").exists()


def test_a_folder_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = WeightStore(tmp_path / "file" / "lent", 1000)
    for digest, piece in zip(DIGESTS, PIECES, strict=True):
        store.put(digest, piece)
    assert ["not cached" in message for message in caplog.messages] == [True]


def read(name, row_bytes, first_row, n_rows, buffer=1):
    tensor = struct.pack("<12xQ4xI8x4xI184x64s4x", buffer, 512, row_bytes, name.encode())
    return tensor + GET_PLACE.pack(first_row * row_bytes, n_rows * row_bytes)


def test_the_same_rows_of_a_caches_later_tensors_are_read_ahead():
    ahead, tensors = ReadAhead(), [("cache_k_l0", 64), ("cache_k_l1", 64), ("cache_v_l0", 32)]
    for request in [*(read(*tensor, 0, 2) for tensor in tensors), read("cache_k_l2", 64, 0, 2, buffer=2)]:
        assert ahead.requests_after(request) == []
    assert ahead.requests_after(read("result_output", 64, 0, 1)) == []
    assert ahead.requests_after(read(*tensors[0], 7, 3)) == [read(*tensor, 7, 3) for tensor in tensors[1:]]
    ahead.forget_buffer(1)
    assert ahead.requests_after(read(*tensors[0], 7, 3)) == []


def test_what_was_read_ahead_answers_its_own_request_once_and_before_any_change():
    ahead, request = ReadAhead(), read("cache_k_l0", 64, 0, 2)
    ahead.hold(request, b"state")
    assert [ahead.take(each) for each in (read("cache_k_l0", 64, 0, 1), request, request)] == [None, b"state", None]
    ahead.hold(request, b"state")
    ahead.drop()
    assert ahead.take(request) is None


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_runs_of_cells_are_counted(tiny, family):
    engine = Engine(weights_of(tiny(family)), "", EngineOptions(slots=3, threads=1, ctx=256))
    engine.evaluate([Run(0, [5] * 10, Position(0), False)])
    assert [engine.context.runs(slot) for slot in range(2)] == [1, 0]
    for step in range(7):
        engine.evaluate([Run(1, [5], Position(step), False)])
        engine.evaluate([Run(0, [5], Position(10 + step), False)])
    assert [engine.context.runs(slot) for slot in range(2)] == [8, 7]
    engine.close()
