"""Prompts with images, from a prefill worker that has the projector to a decode worker that has none."""

from types import SimpleNamespace

import pytest

from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import Rig
from pictures import asking, image_drift, noise, saved
from support import CHECKED, TOLERANCE, Pair, read_tokens, reasons


@pytest.fixture(scope="module", params=["qwen2vl", "qwen35", "gemma3"])
def module_pair(request, tiny, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("rig"), request.param
    mmproj = tiny_models.write_projector(folder / "mmproj.gguf", family)
    # The hybrid also has an MTP head, whose state follows the images.
    settings = {"speculate": "mtp", "draft_min": 2} if family == "qwen35" else {}
    with Rig(folder) as rig:
        model = tiny(family, mtp=bool(settings))
        pair = Pair.start(rig, model, prefill={"mmproj": str(mmproj)}, **settings)
        pair.mmproj, pair.rig = mmproj, rig
        yield pair


def check(pair, parts, answer):
    prompt = pair.client.tokenize(messages=asking(*parts))
    files = [part for part in parts if isinstance(part, bytes)]
    assert image_drift(pair.model, pair.mmproj, prompt, files, answer) < TOLERANCE
    return prompt


def ask(pair, *parts, client=None):
    """The trace of a checked answer, with the prompt's tokens."""
    answer = (client or pair.client).generate(messages=asking(*parts), **CHECKED)
    return SimpleNamespace(**vars(answer.trace), prompt=check(pair, parts, answer))


def image_end(prompt):
    return max(index for index, token in enumerate(prompt) if token < 0) + 1


def test_several_images_cross_with_their_positions(pair):
    # With M-RoPE the second has 20 x 28 cells: more than two pages, at 28 positions.
    trace = ask(pair, "a" * 200, saved(noise()), "and", saved(noise(560, 784), "JPEG"), "Which is larger?")
    assert (trace.route, trace.images_encoded, trace.fallbacks) == ("remote", 2, [])
    assert (trace.prefill_evaluated, trace.decode_evaluated) == (trace.prompt_tokens, 0)
    saved_positions = 0 if pair.model.stem == "gemma3" else (24 - 6) + (560 - 28)
    assert (trace.receipt.n_tokens, trace.receipt.next_pos) == (len(trace.prompt), len(trace.prompt) - saved_positions)


def test_a_new_question_encodes_nothing_and_another_image_never_matches(pair):
    picture, lead = noise(448, 448), "b" * 100
    first = ask(pair, lead, saved(picture), "What is it?")
    assert (first.images_encoded, first.route_reason) == (1, "needs_projector")
    again = ask(pair, lead, saved(picture), "Now a question of another kind.")
    assert (again.images_encoded, again.fallbacks) == (0, [])
    assert again.cached_tokens >= image_end(first.prompt)
    assert again.state_bytes < first.state_bytes or pair.model.stem == "gemma3"  # there all fits in the last page

    picture.putpixel((447, 447), (1, 2, 3))
    other = ask(pair, lead, saved(picture), "What is it?")
    start = next(index for index, token in enumerate(other.prompt) if token < 0)
    assert other.images_encoded == 1
    assert other.cached_tokens == start if pair.model.stem == "qwen2vl" else other.cached_tokens <= start


def test_a_stream_fails_over_without_encoding_again(pair):
    pair.decode.faults.hold("slow_tokens", 0.04)  # by the token, since drafts leave few steps
    parts = ("c" * 240, saved(noise()), "Go on.")
    stream = pair.client.stream(messages=asking(*parts), **{**CHECKED, "max_tokens": 80, "repeat_penalty": 1.2})
    read_tokens(stream, 5)
    pair.decode.faults.arm("step_fails")
    pair.decode.faults.release("slow_tokens")
    answer = stream.result()
    assert (reasons(answer), answer.trace.images_encoded, answer.trace.decode_evaluated) == (["engine_failed"], 1, 0)
    check(pair, parts, answer)


def test_without_a_handoff_the_worker_with_the_projector_answers(pair):
    coordinator = pair.rig.coordinator(route="local")
    coordinator.wait_ready()
    trace = ask(pair, saved(noise()), "Who reads this?", client=coordinator.client)
    assert (trace.decode_worker, trace.route_reason, trace.images_encoded) == ("prefill-0", "only_reader", 1)


def test_saved_state_has_the_image(pair, tmp_path):
    messages = asking("d" * 250, saved(noise()), "Keep this.")
    info = pair.client.save_state(tmp_path / "state", messages=messages)
    assert pair.client.load_state(tmp_path / "state").n_tokens == len(info.tokens)
    assert pair.client.generate(messages=messages, max_tokens=1).trace.images_encoded == 0


def test_a_window_drops_whole_images(pair):
    parts = ("e" * 30, saved(noise(280, 280)), "f" * 20, saved(noise(280, 280)), "What was there?")
    prompt = pair.client.tokenize(messages=asking(*parts))
    first = next(index for index, token in enumerate(prompt) if token < 0)
    size = len(prompt) - first - 20  # it would end inside the first image
    answer = pair.client.generate(messages=asking(*parts), window=size, keep=0, max_tokens=2 * size, ignore_eos=True)
    cells = sum(token < 0 for token in prompt) // 2
    assert (answer.trace.dropped_tokens, answer.trace.images_encoded) == (first + cells, 1)
    assert (len(answer.tokens), reasons(answer)) == (2 * size, ["window_rebuilt"])
