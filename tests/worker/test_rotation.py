"""What a slot holds after its window has moved over an image."""

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.cuts import tile_tokens
from kvrelay_common.pages import Chain
from kvrelay_worker.engine.context import Patch, Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.scheduler.jobs import Answer, Job, Window
from kvrelay_worker.scheduler.rotation import rotate
from support import weights_of


def test_a_keep_that_ends_inside_a_tile_drops_it_and_loses_no_other_cell(tiny):
    engine = Engine(weights_of(tiny("qwen2vl")), "", EngineOptions(1, 1, 256))
    tile = tile_tokens(b"image", 16, 4).tolist()
    places = np.array([[5] * 16, np.arange(16) // 4 + 5, np.arange(16) % 4 + 5, [0] * 16], np.int32)
    engine.evaluate([Run(0, [7] * 5, 0, False)])
    engine.evaluate([Run(0, tile, 5, False, patch=Patch(np.ones((16, 64), np.float32), places, True))])
    tokens = [7] * 5 + tile + [8]
    job = Job(wpb.Work(), tokens, Chain(b"", "", tokens), len(tokens), print, n_tokens=21, next_pos=9)
    job.slot, job.packer, job.goal = 0, Packer(engine), Answer(None, 100, None, Window(40, 10))
    for _ in range(100):
        engine.evaluate([Run(0, [8], job.next_pos, False)])
        job.n_tokens, job.next_pos = job.n_tokens + 1, job.next_pos + 1
        job.tokens.append(8)
        if len(job.tokens) > 40:
            rotate(job, job.answer.window)
        assert engine.holds_cells(0, job.n_tokens)
    assert (job.tokens[:6], min(job.tokens), job.next_pos) == ([7] * 5 + [8], 7, 109)
