"""Reading recorded traffic, scaling it, and sending it in its order."""

import asyncio
import json

import pytest

from kvrelay_cli.bench.replay import replay
from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.target import BenchError
from kvrelay_cli.bench.traces import Recorded, Scaling, at_rate, block_tokens_of, read_trace, select

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50.7500000,96,9\n"
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "trace")

    return write_and_read


def request(**fields):
    return Recorded(**{"prompt_tokens": 8, "output_tokens": 1, **fields})


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        "Conversations;;\n\n" + AZURE.replace(",", ";").lower() + ";;\n",
        AZURE.replace("00000,", "0+00:00,"),
    ],
)
def test_azures_csv_as_programs_save_it(read, content):
    first, second = read(content)
    assert [(each.prompt_tokens, each.output_tokens) for each in (first, second)] == [(374, 44), (96, 9)]
    assert second.at_s - first.at_s == 4.25


def test_mooncakes_jsonl(read):
    lengths = {"input_length": 1100, "output_length": 5}
    timed, turn = read(
        [{"timestamp": 1500, "hash_ids": [0, 1, 2], **lengths}, {"session_id": 0, "delay": 20, **lengths}]
    )
    assert timed == Recorded(prompt_tokens=1100, output_tokens=5, at_s=1.5, blocks=(0, 1, 2))
    assert turn == Recorded(prompt_tokens=1100, output_tokens=5, session=0, delay_s=0.02)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "neither JSONL"),
        (AZURE.splitlines()[0], "holds no request"),
        (AZURE.replace("96", "-96"), "line 3: ContextTokens is '-96'"),
        (AZURE.replace("96", "1,096"), "line 3 has more cells"),
        (AZURE.replace("96", "1.000"), "line 3: ContextTokens is '1.000'"),
        (AZURE.replace("2023-11-16", "01/02/2024"), "line 2: TIMESTAMP is '01/02/2024"),
        ('{"input_length": 3, "output_length": 1}\n\n{"input_length": 3', "line 3: it should be one JSON object"),
        ([{"input_length": 3, "output_length": 1, "timestamp": at} for at in (5, None)], "line 2: either every"),
        ([{"input_length": 3}], "line 1: there is no output_length"),
        ([{"input_length": 1e12, "output_length": 1}], "a whole number of tokens"),
        ([{"input_length": 3, "output_length": 1, "delay": float("nan")}], "delay is nan"),
    ],
)
def test_a_mistake_names_its_line(read, content, message):
    with pytest.raises(BenchError, match=message):
        read(content)


def test_the_lengths_show_the_size_of_a_block():
    assert block_tokens_of([request(prompt_tokens=100, blocks=(1,)), request(prompt_tokens=513, blocks=(1, 2))]) == 512
    assert block_tokens_of([request(prompt_tokens=1000, blocks=tuple(range(15)))]) == 64
    with pytest.raises(BenchError, match="--block-tokens"):
        block_tokens_of([request(prompt_tokens=9000, blocks=(1,)), request(prompt_tokens=9, blocks=(1, 2, 3))])


def test_scaled_prompts_share_what_the_recorded_ones_did():
    def prompt(index, *blocks, seed="a"):
        ask = Scaling(1 / 16, 512).ask(request(prompt_tokens=1440, output_tokens=3, blocks=blocks), seed, index)
        assert (len(ask.prompt.split()), ask.max_tokens) == (90, 1)
        return ask.prompt.split()

    first = prompt(0, 7, 8, 9)
    others = prompt(1, 7, 8, 9), prompt(2, 7, 8, 10), prompt(3, 7), prompt(4), prompt(0, 7, 8, 9, seed="b")
    assert [[*map(str.__eq__, first, other), False].index(False) for other in others] == [90, 64, 32, 0, 0]


def test_choosing_sessions_and_a_rate():
    trace = [request(session=name, delay_s=number) for number, name in enumerate("abcab")]
    assert [each.delay_s for each in select(trace, 2, 3)] == [0, 1, 3]
    bursts = [request(at_s=at_s) for at_s in (10, 10, 10, 16)]
    assert [each.at_s for each in at_rate(bursts, 4)] == pytest.approx([0, 0.25, 0.5, 0.75])


def test_a_turn_waits_for_its_session_and_a_timed_request_for_nothing():
    trace = [request(session=0, delay_s=0), request(session=0, delay_s=86_400), request(at_s=5), request(at_s=5.01)]
    events = []

    async def run():
        last_sent = asyncio.Event()

        async def send(index):
            events.append(f"+{index}")
            if index == 3:
                last_sent.set()
            await last_sent.wait()
            events.append(f"-{index}")
            return Sample(index)

        return await asyncio.wait_for(replay(trace, send), 60)

    assert asyncio.run(run()) == {index: Sample(index) for index in range(4)}
    assert (events[:3], events[-2:]) == (["+0", "+2", "+3"], ["+1", "-1"])
