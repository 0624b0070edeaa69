"""A slow receiver slows the source of pages, and the link's measured speed decides on compression."""

import asyncio

import numpy as np
import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_common.network import Listener
from kvrelay_common.pages import Chain
from kvrelay_worker.state.sections import PAGE, Section
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.links import LinkMeter, Links
from kvrelay_worker.transfer.sender import WINDOW_SECTIONS, Outgoing, Sender


def test_the_source_is_never_more_than_a_few_pages_ahead():
    made, leads = [], []
    chain = Chain(b"F", "", range(256 * 40))

    class SlowReceiver(WorkerServiceServicer):
        async def Transfer(self, frames, context):
            async for _ in frames:
                await asyncio.sleep(0.005)
                leads.append(len(made) - len(leads))
                await context.write(wpb.TransferResponse(ack=wpb.SectionAck()))
            await context.write(wpb.TransferResponse(restored=wpb.Restored()))

    async def pages():
        for index in range(40):
            made.append(index)
            yield Outgoing(Section.of(PAGE, chain, 256 * (index + 1), np.zeros(1000, np.uint8)), wpb.OP_STATE_PUT)

    async def send():
        listener, links, reports = Listener("127.0.0.1:0", []), Links("off"), []
        add_WorkerServiceServicer_to_server(SlowReceiver(), listener.server)
        await listener.server.start()
        async with links.use(listener.address) as link:
            await Sender(link, Encoder(b"L", b"F"), "off", reports.append).send(pages())
        await links.close()
        await listener.server.stop(None)
        return sum(report.state_bytes for report in reports)

    assert asyncio.run(send()) == 40 * 1000
    assert max(leads) == WINDOW_SECTIONS + 1


@pytest.mark.parametrize(("bytes_per_s", "compresses"), [(12e6, True), (1e9, False)])
def test_auto_compresses_on_slow_links_only(bytes_per_s, compresses):
    meter = LinkMeter()
    assert not meter.should_compress("auto")
    for _ in range(2):
        meter.record(6_000_000, 6_000_000, 6_000_000 / bytes_per_s, compressed=False)
    assert meter.should_compress("auto") == compresses
    assert (meter.should_compress("on"), meter.should_compress("off")) == (True, False)


def test_two_stalls_do_not_make_a_link_of_small_sections_slow_for_good():
    meter = LinkMeter()
    meter.correct(64_000, 0.002)
    for _ in range(2):
        assert meter.bytes_per_s is None
        meter.record(64_000, 64_000, 0.2, compressed=False)
    meter.correct(64_000, 0.4)
    assert meter.bytes_per_s == 320_000
    meter.correct(64_000, 0.002)
    assert meter.bytes_per_s == 32e6


def test_auto_gives_up_on_state_that_does_not_shrink():
    meter = LinkMeter()
    for _ in range(20):
        meter.record(6_000_000, 5_990_000, 0.5, compressed=True)
    assert not meter.should_compress("auto")
