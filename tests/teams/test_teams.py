"""Named keys on real processes, through every front."""

import json
import signal

import anthropic
import grpc
import openai
import pytest

import kvrelay
from commandline import invoke
from kvrelay.errors import from_rpc_error
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay_chaos.rig import wait_until
from kvrelay_common.network import bind
from support import fresh_prompt
from teams.conftest import KEYS

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}
# The routes that take a slot, and those that only need a model, each with a body.
WORKING = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/completion": {"prompt": "Hi", "n_predict": 1},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}
ASKING = {
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/apply-template": {"messages": HI},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/chat/completions/input_tokens": {"messages": HI},
}


def resume(teams, name, started, **headers):
    """The first event of a Generate that claims to go on with a stream."""
    request = pb.GenerateRequest(prompts=[{"text": "Hi"}], max_tokens=2, resume={"started": vars(started)})
    with grpc.insecure_channel(teams.coordinator.address) as channel:
        call = InferenceServiceStub(channel).Generate(request, metadata=[("x-api-key", f"sk-{name}"), *headers.items()])
        try:
            return next(iter(list(call))).started, dict(call.initial_metadata())
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None


def test_another_teams_model_answers_as_one_that_does_not_exist(teams, tmp_path):
    before = teams.scrape()
    for path, body in (WORKING | ASKING).items():
        theirs, absent = (teams.post("ann", path, model=model, **body) for model in ("hidden", "absent"))
        assert (theirs.status_code, theirs.text) == (404, absent.text.replace("absent", "hidden")), path
        assert "hidden" not in absent.text
    for path in ("/v1/models/hidden", "/props?model=hidden", "/slots?model=hidden", "/v1/models/small,hidden"):
        assert teams.get("ann", path).status_code == 404
    assert teams.scrape().since(before)("refusals_total", key="ann", reason="model") == 2 * len(WORKING | ASKING) + 4

    ann, started = teams.grpc("ann"), teams.grpc("cy").generate("Hi", model="hidden", max_tokens=1).started
    for call in (
        lambda: ann.generate("Hi", model="hidden,chat"),
        lambda: ann.embed("Hi", model="hidden-embedder"),
        lambda: ann.rerank("a", ["b"], model="hidden"),
        lambda: ann.tokenize("Hi", model="hidden"),
        lambda: ann.detokenize([5], model="hidden"),
        lambda: ann.describe_model("hidden"),
        lambda: ann.save_state(tmp_path / "state", "Hi", model="hidden"),
        lambda: resume(teams, "ann", started),
    ):
        with pytest.raises(kvrelay.ModelNotFoundError):
            call()
    with pytest.raises(kvrelay.InvalidRequestError, match="there is no worker 'both-1'"):
        ann.generate("Hi", decode_worker="both-1")


def test_a_shared_alias_or_no_name_means_the_keys_own_model(teams):
    with teams.running("cy"):  # so that the other model is the less busy one
        for name in ("chat", None):
            assert teams.grpc("ann").generate("Hi", model=name, max_tokens=1).started.model == "small,chat"
        assert teams.grpc("cy").generate("Hi", model="chat", max_tokens=1).started.model == "hidden,chat"
    assert teams.get("ann", "/props?model=chat").json()["model_alias"] == "small,chat"


def test_a_key_loads_its_own_model_by_any_name_and_never_the_default(teams):
    indexer = teams.openai("indexer")
    assert [model.id for model in indexer.models.list()] == ["hidden-embedder"]
    for name in ("vectors", "hidden-embedder", ""):
        answer = indexer.embeddings.with_raw_response.create(model=name, input="Hi")
        assert (answer.parse().model, answer.headers["x-ratelimit-limit-tokens"]) == ("hidden-embedder", "1000")
    for name in ("hidden-default", "absent"):
        with pytest.raises(openai.NotFoundError):
            indexer.embeddings.create(model=name, input="Hi")
    assert teams.post("indexer", "/models/load", model="hidden-default").status_code == 403
    assert (teams.host.loads("hidden-embedder"), teams.host.loads("hidden-default")) == (1, 0)
    assert "hidden-default" not in teams.get("indexer", "/live/state").text
    used = teams.scrape()("key_tokens_total", key="indexer", model="hidden-embedder")
    assert used == 3 * answer.parse().usage.prompt_tokens


def test_a_key_lists_only_its_own_models(teams):
    assert [model.id for model in teams.openai("ann").models.list()] == ["small,chat"]
    assert [model.name for model in teams.grpc("ann").models()] == ["small,chat"]
    assert [worker.id for worker in teams.grpc("ann").status().workers] == ["both-0"]
    for name, sees_others in (("ann", False), ("cy", True), ("plain", True)):
        assert ("hidden" in str(teams.grpc(name).status())) == sees_others
        page = teams.get(name, "/live/state").json()
        assert ("hidden" in str({**page, "requests": []})) == sees_others
    assert [teams.get(name, "/metrics").status_code for name in ("cy", "plain", "nobody")] == [403, 200, 401]


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [("batch", None, 5), ("batch", -9, 5), ("batch", 7, 7), ("vip", None, -5), ("cy", -1, 0), ("plain", -1, -1)],
)
def test_a_key_can_lower_its_priority_but_not_raise_it(teams, name, asked, given):
    with teams.running(name, priority=asked):
        assert [request.priority for request in teams.grpc(name).requests()] == [given]


def test_max_tokens_ends_every_answer_as_its_own_limit_would(teams):
    for asked, expected in ((None, 6), (100, 6), (3, 3)):
        answer = teams.grpc("brief").generate("Hi", model="small", max_tokens=asked, ignore_eos=True, n=2)
        assert [(len(choice.tokens), choice.finish_reason) for choice in answer.choices] == [(expected, "length")] * 2
    message = teams.post("brief", "/v1/messages", model="small", messages=HI, max_tokens=32000, ignore_eos=True).json()
    assert (message["usage"]["output_tokens"], message["stop_reason"]) == (6, "max_tokens")


def test_no_salt_reaches_a_private_cache(teams, tmp_path):
    def cached(name, prompt, salt=None):
        return teams.grpc(name).generate(prompt, model="small", max_tokens=1, cache_salt=salt).trace.cached_tokens

    prompt, shared = fresh_prompt(300), fresh_prompt(300)
    assert cached("ann", prompt) == 0
    assert cached("ann", prompt) >= 256
    assert cached("ann", prompt, "one user") == 0
    stolen = teams.grpc("ann").save_state(tmp_path / "state", prompt).cache_salt
    assert "ann" in stolen
    # Each of these would leave the prompt in the cache for the next, if they shared one.
    tries = [("bob", None), ("bob", stolen), ("cy", None), ("cy", stolen)]
    assert [cached(name, prompt, salt) for name, salt in tries] == [0] * len(tries)
    assert cached("cy", shared) == 0
    assert (cached("ann", shared), cached("plain", shared) >= 256) == (0, True)


def test_max_running_is_a_429_in_the_shape_of_each_api(teams, tmp_path):
    before = teams.scrape()
    with teams.running("two", n=2):
        for path, body in WORKING.items():
            refused = teams.post("two", path, model="small", **body)
            assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error"), path
            assert (refused.headers["retry-after"], refused.headers["x-ratelimit-remaining-requests"]) == ("1", "0")
        with pytest.raises(openai.RateLimitError, match="key two has max-running = 2") as raised:
            teams.openai("two").chat.completions.create(model="small", messages=HI, stream=True)
        assert raised.value.code == "rate_limit_exceeded"
        with pytest.raises(anthropic.RateLimitError) as raised:
            teams.anthropic("two").messages.create(model="small", messages=HI, max_tokens=1)
        assert raised.value.body["type"] == "error"
        with pytest.raises(kvrelay.RateLimitError) as raised:
            teams.grpc("two").save_state(tmp_path / "state", "Hi", model="small")
        assert raised.value.retry_after_s == 1
        assert teams.grpc("two").tokenize("Hi", model="small")
        assert teams.grpc("cy").generate("Hi", model="small", max_tokens=1).tokens
    assert teams.scrape().since(before)("refusals_total", key="two", reason="max_running") == len(WORKING) + 3
    wait_until(lambda: not teams.grpc("two").requests(), "the stream's end")
    never = teams.post("two", "/v1/completions", model="small", prompt="Hi", n=3)
    assert (never.status_code, never.headers["x-should-retry"]) == (429, "false")
    streamed = teams.post("two", "/v1/completions", model="small", prompt="Hi", max_tokens=1, stream=True)
    assert [streamed.headers[f"x-ratelimit-{part}-requests"] for part in ("limit", "remaining")] == ["2", "1"]


def test_a_resume_takes_the_place_of_its_own_stream_and_of_no_other(teams):
    with teams.running("leaver") as own, teams.running("cy") as other:
        with pytest.raises(kvrelay.RateLimitError):
            resume(teams, "leaver", other.started)
        assert resume(teams, "leaver", own.started)[0].request_id == own.started.request_id
        with pytest.raises(kvrelay.CancelledError, match="resumed"):
            own.result()
        resume(teams, "leaver", other.started)
        assert [request.id for request in teams.grpc("cy").requests()] == [other.started.request_id]


def test_tokens_per_minute_counts_prompts_once_and_says_how_long_to_wait(teams):
    def complete(n_tokens, **body):
        return teams.post("metered", "/v1/completions", model="small", prompt=fresh_prompt(n_tokens), **body)

    before, never = teams.scrape(), complete(601)
    assert (never.status_code, never.headers["x-should-retry"]) == (429, "false")
    assert (never.headers["x-ratelimit-remaining-tokens"], never.headers["x-ratelimit-reset-tokens"]) == ("600", "0s")
    first = complete(590, n=2, max_tokens=5, ignore_eos=True)
    assert (first.status_code, first.headers["x-ratelimit-limit-tokens"]) == (200, "600")
    assert int(first.headers["x-ratelimit-remaining-tokens"]) < 300
    refused = complete(590)
    assert (refused.status_code, "x-should-retry" in refused.headers) == (429, False)
    assert 30 < int(refused.headers["retry-after"]) <= 60
    grown, usage = teams.scrape().since(before), first.json()["usage"]
    used = [grown("key_tokens_total", key="metered", model="small,chat", kind=kind) for kind in ("prompt", "generated")]
    assert used == [usage["prompt_tokens"], usage["completion_tokens"]] == [590, 10]
    assert grown("refusals_total", key="metered", reason="tokens_per_minute") == 2
    assert [grown("key_requests_total", key="metered", outcome=outcome) for outcome in ("ok", "failed")] == [1, 2]


def test_an_answer_is_never_cut_and_its_tokens_are_owed(teams):
    spender = teams.grpc("spender")
    assert len(spender.generate("Hi", model="small", max_tokens=300, ignore_eos=True).tokens) == 300
    with pytest.raises(kvrelay.RateLimitError) as raised:
        spender.generate("Hi", model="small")
    assert 120 < raised.value.retry_after_s < 250


def test_a_key_sees_and_cancels_only_its_own_requests(teams):
    def on_page(name):
        return {row["id"] for row in teams.get(name, "/live/state").json()["requests"]}

    with teams.running("cy") as cys, teams.running("plain") as plains:
        cy, plain = cys.started.request_id, plains.started.request_id
        for name, expected in (("cy", [cy]), ("plain", [plain]), ("bob", []), ("operator", [cy, plain])):
            assert [request.id for request in teams.grpc(name).requests()] == expected
            assert on_page(name) & {cy, plain} == set(expected)
        assert teams.grpc("bob").cancel_request(cy) == teams.grpc("plain").cancel_request(cy) == []
        assert [request.key for request in teams.grpc("cy").cancel_request(cy)] == ["cy"]
        with pytest.raises(kvrelay.CancelledError, match="its own key"):
            cys.result()
    assert teams.logged(cy)["outcome"] == "cancelled"
    assert [cy in on_page(name) for name in ("cy", "operator", "bob", "plain")] == [True, True, False, False]


def test_a_dead_coordinator_is_named_and_the_others_are_still_asked(teams):
    with bind("127.0.0.1:0") as unserved, teams.running("bob") as bobs:
        dead = f"127.0.0.1:{unserved.getsockname()[1]}"
        unserved.close()
        status, output = invoke(
            "requests", "--grpc", f"{dead},{teams.coordinator.address}", "--cluster-token", "sk-operator"
        )
        assert (status, bobs.started.request_id in output, f"Error: {dead}" in output) == (1, True, True)


def test_an_operator_lists_and_cancels_from_the_command_line(teams):
    def run(*args):
        return invoke("requests", *args, "--grpc", teams.coordinator.address, "--cluster-token", "sk-operator")

    with teams.running("bob") as bobs:
        chunks = teams.openai("cy").chat.completions.create(model="small", messages=HI, stream=True, **ENDLESS)
        answer_id = next(chunks).id
        listed = json.loads(run("--json")[1])
        assert [(row["key"], row["api"]) for row in listed] == [("bob", "grpc"), ("cy", "chat")]
        assert run("--key-name", "bob")[1].split()[11:16] == [listed[0]["id"], "bob", "small,chat", "grpc", "decode"]
        assert run("cancel", answer_id) == (0, "cancelled 1 request(s)\n")
        with pytest.raises(openai.APIError, match="cancelled by an operator"):
            list(chunks)
        status, output = run("cancel", answer_id)
        assert (status, answer_id in output) == (1, True)
        assert run("cancel", "--key-name", "bob")[0] == 0
        with pytest.raises(kvrelay.CancelledError, match="an operator"):
            bobs.result()


def test_a_clients_id_is_in_the_response_and_the_log_and_in_no_metric(teams):
    sent, safe = b"job-7 key=ann \xe9", "job-7%20key=ann%20%E9"
    response = teams.post("cy", "/v1/completions", {"x-request-id": sent}, model="small", prompt="Hi", max_tokens=1)
    line = teams.logged(response.headers["request-id"])
    assert (line["key"], line["model"], line["client_request_id"]) == ("cy", "small,chat", safe)
    others = [teams.post(name, "/tokenize", {"x-request-id": sent}) for name in ("cy", "nobody")]
    assert {each.headers["x-request-id"] for each in (response, *others)} == {safe}
    started = teams.grpc("cy").generate("Hi", model="small", max_tokens=1).started
    assert resume(teams, "cy", started, **{"x-request-id": "job-8"})[1]["x-request-id"] == "job-8"
    assert "job-" not in teams.scrape().text


def test_wrong_keys_and_a_keys_operator_calls_are_counted(teams):
    before = teams.scrape()
    assert teams.get("nobody", "/v1/models").status_code == 401
    with pytest.raises(kvrelay.AuthenticationError):
        teams.grpc("nobody").requests()
    with pytest.raises(kvrelay.PermissionDeniedError):
        teams.grpc("cy").drain("both-0")
    grown = teams.scrape().since(before)
    assert grown("refusals_total", key="", reason="invalid_api_key") == 2
    assert grown("refusals_total", key="cy", reason="permission_denied") == 1


def test_usage_outlasts_a_reload_and_a_removed_key_is_refused(teams):
    def reload(keys, probe):
        teams.write_keys(keys)
        teams.coordinator.child.process.send_signal(signal.SIGHUP)
        wait_until(lambda: teams.get(probe, "/v1/models").is_success, "the reload")

    with teams.running("leaver") as stream:
        reload(KEYS | {"leaver": {"key": "sk-renewed", "max-running": 1}}, "renewed")
        assert teams.get("leaver", "/v1/models").status_code == 401
        with pytest.raises(kvrelay.RateLimitError):
            teams.grpc("renewed").generate("Hi", model="small")
        assert [request.id for request in teams.grpc("renewed").requests()] == [stream.started.request_id]
        reload(KEYS, "leaver")
