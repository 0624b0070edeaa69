"""Beside a prompt whose chunks are longer than a stream's gap, the coordinator evens out what the worker sends."""

import httpx

from coordinator.observe.watched import Scrape
from kvrelay_chaos.switchboard import Switchboard
from support import fresh_prompt, read_tokens


def test_held_tokens_cover_the_chunks_unless_that_is_off(rig, tiny):
    Switchboard(rig.folder / "both-0").hold("slow_tokens", 0.005)  # so an efficient chunk takes over 0.3 s
    rig.worker(tiny(), "both", ctx=4096)
    holding, plain = (rig.coordinator(http="127.0.0.1:0", max_gap_ms=80, max_hold_ms=ms) for ms in (2000, 0))

    def buckets(coordinator, n_prompt):
        """The counts of the gaps as produced, and as delivered, by their bound. Also the stream's trace."""
        coordinator.wait_ready()
        stream = coordinator.client.stream("a", max_tokens=120, ignore_eos=True)
        read_tokens(stream, 1)
        coordinator.client.generate(fresh_prompt(n_prompt), max_tokens=0)
        answer = stream.result()
        assert len(answer.tokens) == 120
        samples = Scrape(httpx.get(f"http://{coordinator.options['http']}/metrics", trust_env=False)).samples
        names = ("kvrelay_produced_gap_seconds_bucket", "kvrelay_token_gap_seconds_bucket")
        return *({s.labels["le"]: s.value for s in samples if s.name == name} for name in names), answer.trace

    produced, delivered, trace = buckets(holding, 384)
    assert trace.max_produced_gap_ms > 300
    assert delivered["+Inf"] - delivered["0.25"] < produced["+Inf"] - produced["0.25"]
    produced, delivered, _ = buckets(plain, 64)
    assert produced == delivered
