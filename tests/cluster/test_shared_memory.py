"""Handoffs between workers of one host pass large sections through shared memory, under the same checks."""

import os
from pathlib import Path

import numpy as np
import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_chaos.proxy import Proxy
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Chain
from kvrelay_worker.state.buffers import Buffers
from kvrelay_worker.state.sections import PAGE, Header, Section
from kvrelay_worker.transfer import shared
from kvrelay_worker.transfer.frames import Decoder, Encoder
from kvrelay_worker.transfer.links import Links
from support import Pair, fresh_prompt, reasons

pytestmark = pytest.mark.skipif(not shared.IS_SUPPORTED, reason="shared memory needs Linux")

CHAIN = Chain(b"F", "", range(256))
DATA = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)


def shared_frame(segment):
    section = Section.of(PAGE, CHAIN, 256, DATA)
    (frame,) = Encoder(b"L", b"F").frames(section, wpb.OP_STATE_PUT, compress=False, segment=segment)
    return frame


def decode(frame):
    return Decoder(b"L", b"F", lambda wire: Header.from_proto(wire, CHAIN)).feed(frame)


def refusal(frame):
    with pytest.raises(Fault) as caught:
        decode(frame)
    return caught.value.reason


def test_a_frame_names_its_bytes_and_the_receiver_keeps_a_copy():
    segment = shared.Segment()
    frame = shared_frame(segment)
    section = decode(frame)
    segment.write(np.zeros(100, np.uint8))
    assert (frame.ByteSize() < 300, np.array_equal(section.data, DATA)) == (True, True)
    assert refusal(frame) is Reason.BAD_CHECKSUM


def test_a_segment_that_is_short_or_gone_is_refused():
    segment = shared.Segment()
    frame = shared_frame(segment)
    with pytest.raises(PermissionError):
        os.ftruncate(frame.shared.descriptor, 1000)
    frame.raw_length = frame.section.length = len(DATA) + 2
    assert refusal(frame) is Reason.TRUNCATED
    del segment
    assert refusal(frame) is Reason.LINK_FAILED


def test_a_frame_can_name_no_other_file(tmp_path):
    segment = shared.Segment()
    frame = shared_frame(segment)
    DATA.tofile(tmp_path / "other")
    with (tmp_path / "other").open("rb") as other:
        frame.shared.descriptor = other.fileno()
        assert refusal(frame) is Reason.LINK_FAILED
    frame = shared_frame(segment)
    frame.shared.secret = "0" * 32
    assert refusal(frame) is Reason.LINK_FAILED


def test_memory_is_shared_only_with_a_peer_of_this_host_that_is_dialled_directly():
    receiver, sender = Links("auto", shared_at="127.0.0.1:7001"), Links("auto", shared_at="127.0.0.1:7002")
    grant = wpb.Grant(sharing=receiver.offer)
    assert sender.segments_for(grant, "127.0.0.1:7001")
    assert not sender.segments_for(grant, "127.0.0.1:17001")
    assert not sender.segments_for(wpb.Grant(), "127.0.0.1:7001")
    assert not Links("auto").segments_for(grant, "127.0.0.1:7001")
    assert not Links("on", shared_at="127.0.0.1:7003").segments_for(grant, "127.0.0.1:7001")
    grant.sharing.proof.secret = "0" * 32  # another host has a process with the same number
    assert not sender.segments_for(grant, "127.0.0.1:7001")


def test_memory_is_used_again_only_after_its_last_view_has_gone():
    buffers = Buffers()
    first = buffers.take(len(DATA))
    address, view = first.ctypes.data, first[10:20].view(np.uint16)
    del first
    second = buffers.take(len(DATA))
    assert second.ctypes.data != address
    del view
    placeholder = np.empty(len(DATA), np.uint8)  # malloc would hand the memory out here, had it been freed
    assert buffers.take(len(DATA)).ctypes.data == address != placeholder.ctypes.data


def test_prepared_memory_has_been_written_to_before_it_is_taken():
    buffers = Buffers()
    buffers.prepare(len(DATA)).result()
    assert buffers.take(len(DATA)).all()


def bytes_shared_by(node):
    files = Path(f"/proc/{node.child.process.pid}/fd").iterdir()
    return sum(path.stat().st_size for path in files if "memfd:kvrelay-state" in os.path.realpath(path))


def test_a_large_handoff_is_right_through_shared_memory_and_through_the_network(rig, tiny):
    model = tiny("qwen35", state=256)
    pair, prompt = Pair.start(rig, model), fresh_prompt(300)
    trace = pair.checked(prompt).trace
    assert (trace.prefill_evaluated, trace.decode_evaluated, trace.fallbacks) == (300, 0, [])
    assert bytes_shared_by(pair.prefill) >= shared.MIN_SHARED_BYTES

    with Proxy() as proxy:
        distant = rig.worker(model, "decode", advertise=proxy.address)
        proxy.target = distant.address
        far = Pair(model, pair.prefill, distant, rig.coordinator([pair.prefill, distant], route="remote"))
        far.coordinator.wait_ready()
        answer = far.checked(prompt)
        assert (answer.trace.cached_tokens, answer.trace.decode_evaluated, reasons(answer)) == (300, 0, [])
        assert proxy.offered_bytes() >= answer.trace.state_bytes >= shared.MIN_SHARED_BYTES
