"""The frame codec: what is sent arrives, and no damage to a frame gives different bytes."""

import tracemalloc

import numpy as np
import pytest
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import MAX_FRAME_BYTES
from kvrelay_common.pages import Chain
from kvrelay_worker.state.sections import PAGE, Header, Section, digest_of
from kvrelay_worker.transfer.frames import MAX_PAYLOAD_BYTES, Decoder, Encoder

LEASE, FINGERPRINT = b"L" * 16, b"F" * 16
CHAIN = Chain(FINGERPRINT, "", range(2000))
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

blobs = st.one_of(
    st.binary(max_size=300), st.builds(lambda part, n: part * n, st.binary(max_size=5), st.integers(0, 200))
)
transfers = st.tuples(st.lists(blobs, min_size=1, max_size=4), st.integers(1, 400), st.booleans())


def encode(datas, payload_bytes, compress):
    encoder = Encoder(LEASE, FINGERPRINT, payload_bytes)
    sections = [Section.of(PAGE, CHAIN, 256 * (i + 1), np.frombuffer(data, np.uint8)) for i, data in enumerate(datas)]
    return [frame for section in sections for frame in encoder.frames(section, wpb.OP_STATE_PUT, compress=compress)]


def admit(wire):
    if not 0 < wire.n_tokens <= 2000 or wire.length > 8 << 20:
        raise Fault(Reason.BAD_FRAME)
    return Header.from_proto(wire, CHAIN)


def decode(frames):
    decoder = Decoder(LEASE, FINGERPRINT, admit)
    sections = [section for frame in frames if (section := decoder.feed(frame))]
    decoder.finish()
    return [section.data.tobytes() for section in sections]


@seeded
@given(transfers)
def test_sections_survive_any_cut(transfer):
    frames = [wpb.TransferRequest.FromString(frame.SerializeToString()) for frame in encode(*transfer)]
    assert decode(frames) == transfer[0]
    assert all(len(frame.payload) <= frame.raw_length for frame in frames)


@seeded
@given(transfers, st.data())
def test_a_flipped_bit_never_changes_the_bytes(transfer, data):
    frames = encode(*transfer)
    index = data.draw(st.integers(0, len(frames) - 1))
    wire = bytearray(frames[index].SerializeToString())
    wire[data.draw(st.integers(0, len(wire) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    try:
        frames[index] = wpb.TransferRequest.FromString(wire)
    except Exception:  # gRPC fails the call
        return
    try:
        assert decode(frames) == transfer[0]
    except Fault:
        return


@seeded
@given(transfers, st.data())
def test_frames_out_of_order_are_refused(transfer, data):
    frames = encode(*transfer)
    order = data.draw(st.lists(st.integers(0, len(frames) - 1), min_size=1, max_size=8))
    if order != list(range(len(order))):
        with pytest.raises(Fault, match="bad_frame"):
            decode([frames[index] for index in order])


def test_a_stream_may_not_end_inside_a_section():
    with pytest.raises(Fault, match="truncated"):
        decode(encode([b"abcdef"], 2, False)[:-1])


def test_a_frame_is_at_most_one_mebibyte():
    data = np.random.default_rng(0).bytes(3 * MAX_FRAME_BYTES)
    for compress in (False, True):
        frames = encode([data], MAX_PAYLOAD_BYTES, compress)
        assert max(frame.ByteSize() for frame in frames) <= MAX_FRAME_BYTES
        assert decode(frames) == [data]
        assert frames[0].section.digest == digest_of(np.frombuffer(data, np.uint8))


def test_half_floats_compress():
    data = np.random.default_rng(0).standard_normal(200_000).astype(np.float16).tobytes()
    assert sum(len(frame.payload) for frame in encode([data], MAX_PAYLOAD_BYTES, True)) < 0.9 * len(data)


@pytest.mark.parametrize("kind", ["declared", "undeclared", "lying", "second_frame"])
def test_a_bomb_is_refused_without_being_unpacked(kind):
    (frame,) = encode([bytes(70_000)], MAX_PAYLOAD_BYTES, True)
    zeros = bytes(64 << 20)
    if kind == "lying":
        honest = zstandard.compress(zeros, 1)
        frame.payload = honest.replace(len(zeros).to_bytes(4, "little"), (70_000).to_bytes(4, "little"), 1)
        assert zstandard.frame_content_size(frame.payload) == 70_000
    elif kind == "second_frame":
        frame.payload += zstandard.compress(zeros, 1)
    else:
        frame.payload = zstandard.ZstdCompressor(1, write_content_size=kind == "declared").compress(zeros)
    frame.checksum = xxhash.xxh3_64_intdigest(frame.payload)
    tracemalloc.start()
    try:
        with pytest.raises(Fault, match="bad_frame"):
            decode([frame])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
