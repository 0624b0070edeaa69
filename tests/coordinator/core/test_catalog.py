"""Which model a name means."""

import pytest

from kvrelay.errors import InvalidRequestError, ModelNotFoundError
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.catalog import Catalog
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import WorkerView


def worker(model, architecture="llama"):
    view = WorkerView(model, {})
    status = pb.WorkerStatus(id=f"of-{model}", role="both", state="ready", model=model, slots=1)
    status.fingerprint["weights"] = f"weights of {model}"
    view.update(wpb.WatchResponse(status=status, architecture=architecture))
    return view


def never_answered(*, tried=True):
    return WorkerView("down", {}, tried=tried)


def catalog_of(*workers, earlier=(), strict=False):
    catalog = Catalog(workers, strict=strict)
    catalog.remember([*earlier, *(view.model for view in workers)])
    return catalog


@pytest.mark.parametrize("name", ["", "a", "gpt-4o"])
def test_one_model_answers_to_any_name_also_with_a_worker_down(name):
    catalog = catalog_of(worker("a"), never_answered(), earlier=["b"])
    assert catalog.bind(name).model == catalog.describe(name).name == "a"


@pytest.mark.parametrize("name", ["b", "c", "b, c"])
def test_the_name_of_an_earlier_model_is_never_given_to_another(name):
    assert catalog_of(worker("a"), never_answered(), earlier=["b, c"]).bind(name) is None
    with pytest.raises(ModelNotFoundError, match="any more: this cluster serves a"):
        catalog_of(worker("a"), earlier=["b, c"]).bind(name)


def test_a_name_is_not_guessed_before_every_worker_has_been_tried():
    catalog = catalog_of(worker("a"), never_answered(tried=False))
    assert (catalog.bind("b"), catalog.describe("b"), catalog.bind("a").model) == (None, None, "a")


def test_strict_models_guess_nothing():
    catalog = catalog_of(worker("a"), strict=True)
    assert catalog.bind("a").model == catalog.bind("").model == "a"
    with pytest.raises(ModelNotFoundError, match="there is no model 'gpt-4o'"):
        catalog.bind("gpt-4o")
    with pytest.raises(InvalidRequestError, match="name a model"):
        catalog_of(worker("a"), earlier=["b"], strict=True).bind("")


@pytest.mark.parametrize("name", ["code", "fim", "code, fim"])
def test_each_alias_in_a_list_answers_and_so_does_the_list(name):
    workers = worker("code, fim"), worker("chat")
    catalog = catalog_of(*workers, strict=True)
    assert catalog.bind(name).model == "code, fim"
    assert Catalog(workers).models()[1].aliases == ["code", "fim"]
    assert catalog.bind(name).system_fingerprint != catalog.bind("chat").system_fingerprint


def test_architectures_clash_only_under_one_name():
    catalog = catalog_of(worker("a,x"), worker("b,x", "qwen3"), worker("c", "gemma3"), worker("a"))
    (clash,) = catalog.clashes("a,x")
    assert "'x' stands for different architectures (llama on of-a,x, qwen3 on of-b,x)" in clash
    assert list(catalog.clashes("c")) == []


def host(*names, **aliases):
    view = HostView("10.0.0.1:1")
    models = [hpb.HostedModel(name=name, aliases=aliases.get(name, ()), status="unloaded") for name in names]
    view.update(hpb.AttendResponse(id="host", models=models))
    return view


WAITS = ""


@pytest.mark.parametrize(
    ("workers", "hosts", "options", "name", "outcome"),
    [
        (["a"], [host("a", "b")], {}, "b", "b"),
        (["a"], [host("a", "b", b=["big"])], {}, "big", "b"),
        ([], [host("a", "b", a=["b"])], {}, "b", "b"),
        (["a"], [host("a")], {}, "", "a"),
        (["a"], [host("a")], {}, "gpt-4o", ModelNotFoundError),
        (["a"], [host("a", "b")], {}, "", InvalidRequestError),
        (["a"], [host("a", "b")], {}, "../b.gguf", ModelNotFoundError),
        ([], [host()], {}, "a", ModelNotFoundError),
        (["a", "b"], [], {"default": "b"}, "", "b"),
        (["a", "b"], [], {"default": "b"}, "gpt-4o", "b"),
        (["a", "b"], [], {"default": "b"}, "a", "a"),
        (["a", "b"], [], {"default": "b"}, "earlier", ModelNotFoundError),
        (["a", "b"], [], {"default": "b", "strict": True}, "", "b"),
        (["a", "b"], [], {"default": "b", "strict": True}, "gpt-4o", ModelNotFoundError),
        (["a"], [], {"default": "b"}, "", ModelNotFoundError),
        (["a", None], [], {"default": "b"}, "gpt-4o", WAITS),
        (["a"], [host("a", "b")], {"default": "b"}, "gpt-4o", "b"),
        # The member that is down may be a host that offers it.
        (["a", None], [host("a")], {"default": "a"}, "c", WAITS),
        (["a"], [], {"expected": ["b"]}, "b", "b"),
        (["a"], [], {"expected": ["b"]}, "gpt-4o", ModelNotFoundError),
        (["a,x"], [], {"expected": ["a"]}, "gpt-4o", "a,x"),
    ],
)
def test_what_a_name_means_with_hosts_a_default_and_expected_models(workers, hosts, options, name, outcome):
    catalog = Catalog([worker(model) if model else never_answered() for model in workers], hosts, **options)
    catalog.remember(["earlier"] if name == "earlier" else [])
    if not isinstance(outcome, str):
        with pytest.raises(outcome):
            catalog.bind(name)
        assert catalog.label(name) == ""
        return
    binding = catalog.bind(name)
    assert (catalog.label(name), binding and binding.model) == (outcome, outcome if outcome in workers else None)


def test_new_requests_avoid_a_retiring_worker_and_a_resumed_one_does_not():
    old, new = worker("a"), worker("a")
    catalog = catalog_of(old)
    binding, old.retiring, new.weights = catalog.bind("a"), True, "new"
    assert (catalog.bind("a"), catalog.bind("a", old.weights), catalog.is_replaced(binding)) == (None, binding, False)
    assert catalog_of(old, new).is_replaced(binding)
    assert not catalog_of(old, new, worker("a")).is_replaced(binding)
