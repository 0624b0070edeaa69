"""Which model a name means."""

import pytest

from kvrelay.errors import InvalidRequestError, ModelNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.catalog import Catalog, list_models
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
    assert list_models(workers)[1].aliases == ["code", "fim"]
    assert catalog.bind(name).system_fingerprint != catalog.bind("chat").system_fingerprint


def test_architectures_clash_only_under_one_name():
    catalog = catalog_of(worker("a,x"), worker("b,x", "qwen3"), worker("c", "gemma3"), worker("a"))
    (clash,) = catalog.clashes("a,x")
    assert "'x' stands for different architectures (llama on of-a,x, qwen3 on of-b,x)" in clash
    assert list(catalog.clashes("c")) == []
