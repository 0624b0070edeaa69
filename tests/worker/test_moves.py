"""A running stream goes to another lease with its state: nothing is recomputed, and its logits stay right."""

import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import Chain
from leases import Worker, answer_of
from support import TOLERANCE, drift, fresh_prompt


def begin_move(source, lease, target, prompt, n_known, work=None, **fields):
    """The target learns of only `n_known` tokens from its opening."""
    accepted = [token.id for token in lease.tokens[:n_known]]
    arrival = target.decode(prompt, work, **{**fields, "local": False, "moving": True, "accepted": accepted})
    lease.command(move=wpb.Move(address=target.node.address, grant=arrival.until("grant")))
    return arrival


def moved_answer(source, target, prompt, work=None):
    """The tokens of an answer that moved once it had filled a page, and 20 more."""
    source.node.faults.hold("slow", 0.002)
    lease = source.decode(prompt, work)
    lease.read_tokens(520 - len(prompt))
    evaluated = target.status().evaluated_tokens
    arrival = begin_move(source, lease, target, prompt, 3, work)
    manifest, receipt = lease.until("moved").state, arrival.until("receipt")
    tokens = [*prompt, *(token.id for token in lease.tokens)]
    assert (manifest, manifest.n_tokens) == (receipt.state, len(tokens))
    assert manifest.last_page_key == Chain(source.fingerprint, "", tokens).key(len(tokens))
    progress = arrival.until("progress")
    assert (progress.replayed_tokens, target.status().evaluated_tokens) == (0, evaluated)
    assert lease.close() == []
    arrival.command(commit=wpb.Commit())
    after = arrival.read_tokens(20)[:20]
    arrival.close()
    source.settle()
    target.settle()
    return [*lease.tokens, *after]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.optin)


@pytest.mark.parametrize(
    ("family", "speculate"),
    [
        ("qwen35", "mtp"),
        ("gemma3", "ngram"),
        slow("llama", "draft"),
        slow("mamba", "ngram"),
        *(slow(family, None) for family in ("llama", "qwen2vl", "gemma4", "mamba2", "qwen35")),
    ],
)
def test_every_family_moves(rig, tiny, family, speculate):
    model = tiny(family, mtp=speculate == "mtp")
    speculate = f"draft:{model}" if speculate == "draft" else speculate
    worker = Worker(rig.worker(model, "both", ctx=4096, slots=2, speculate=speculate, draft_min=2))
    for work in ({"cold": True}, None):  # every page travels, or only those that the receiver lacks
        prompt = fresh_prompt(490)
        assert drift(model, prompt, answer_of(moved_answer(worker, worker, prompt, work))) < TOLERANCE


@pytest.fixture(scope="module")
def module_exact(module_rig, tiny):
    nodes = [module_rig.worker(tiny(), "both", exact=True, slots=2) for _ in range(2)]
    return [Worker(node) for node in nodes]


@pytest.fixture
def exact(module_exact):
    yield module_exact
    for worker in module_exact:
        worker.settle()


def undisturbed(worker, prompt, count):
    lease = worker.decode(prompt, max_tokens=count)
    tokens = lease.read_tokens(count)
    lease.close()
    return tokens


def test_an_exact_stream_is_the_same_bit_for_bit(exact):
    prompt = fresh_prompt(490)
    tokens = moved_answer(*exact, prompt)
    assert tokens == undisturbed(exact[0], prompt, len(tokens))
    # What was evaluated one token at a time must not serve a prompt that has the same tokens.
    lease = exact[1].decode([*prompt, *(token.id for token in tokens)], max_tokens=1)
    assert lease.until("progress").cached_tokens == 256
    lease.close()


def test_scoring_a_prompt_leaves_an_exact_answer_as_it_is(exact):
    prompt = fresh_prompt(300)
    lease = exact[0].decode(prompt, max_tokens=5, prompt_logprobs=1)
    assert lease.until("prompt_logprobs").tokens
    assert lease.read_tokens(5) == undisturbed(exact[1], prompt, 5)
    lease.close()


@pytest.mark.optin
@pytest.mark.parametrize("family", ["qwen35", "mamba"])
def test_exact_streams_with_recurrent_state(rig, tiny, family):
    worker, prompt = Worker(rig.worker(tiny(family), "both", exact=True, slots=2)), fresh_prompt(490)
    tokens = moved_answer(worker, worker, prompt)
    assert tokens == undisturbed(worker, prompt, len(tokens))


@pytest.mark.parametrize("failure", ["damaged_frame", "failed_restore", "receipt_refused"])
def test_a_stream_whose_move_fails_goes_on_where_it_is(exact, failure):
    (source, target), prompt = exact, fresh_prompt(100)
    source.node.faults.hold("slow", 0.002)
    lease = source.decode(prompt)
    lease.read_tokens(5)
    if failure == "damaged_frame":
        source.node.faults.arm("flipped_bit", section=0)
    elif failure == "failed_restore":
        target.node.faults.arm("restore_fails")
    arrival = begin_move(source, lease, target, prompt, 5)
    if failure == "receipt_refused":
        lease.until("moved")
        lease.command(stay=wpb.Stay())
    else:
        assert lease.until("move_failed").reason == ("bad_checksum" if failure == "damaged_frame" else "restore_failed")
    arrival.close()
    tokens = lease.read_tokens(len(lease.tokens) + 10)
    lease.close()
    source.settle()
    assert tokens == undisturbed(source, prompt, len(tokens))


@pytest.mark.parametrize("fields", [{"max_tokens": 5}, {"sampling": pb.Sampling(mirostat=2, ignore_eos=True)}])
def test_what_cannot_move_says_so(exact, fields):
    (source, target), prompt = exact, fresh_prompt(20)
    source.node.faults.hold("slow", 0.002)
    lease = source.decode(prompt, **fields)
    lease.read_tokens(5)
    arrival = begin_move(source, lease, target, prompt, 2, **fields)
    assert lease.until("move_failed").reason == "unmovable"
    arrival.close()
    lease.close()
