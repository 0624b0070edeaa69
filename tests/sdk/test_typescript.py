"""The installed TypeScript package, against live clusters and beside the Python SDK. One file, so one build."""

import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay import Client, Infill, _requests, errors
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from support import Pair
from tools import ROOT, program
from worker.prompts.support import template

PACKAGE = ROOT / "sdk" / "typescript"
USER = {"role": "user", "content": "Weather?"}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ['Zü"rich']}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "weather"}}


def camel(options):
    return {re.sub("_(.)", lambda match: match[1].upper(), name): value for name, value in options.items()}


@pytest.fixture(scope="module")
def module_pair(module_rig, tiny):
    """Exact, so that an answer can be compared with another client's, token for token."""
    path = module_rig.folder / "chat.jinja"
    path.write_text(template("hermes"))
    return Pair.start(module_rig, tiny(), ctx=16384, slots=4, exact=True, chat_template=path)


@pytest.fixture
def run(node, pair):
    """Runs a script that has a `client` of the live cluster."""
    address = pair.coordinator.address
    return lambda body, **values: node.run(
        f"const client = new Client(input.address);{body}", address=address, **values
    )


class Scripted(inference_pb2_grpc.InferenceServiceServicer):
    """Records each Generate. A prompt that names an error class gets that error, and "short" no last delta."""

    def __init__(self):
        self.requests, self.metadata = [], []

    def Generate(self, request, context):
        self.requests.append(request)
        self.metadata.append(dict(context.invocation_metadata()))
        text = request.prompts[0].text
        if text == "limited" and len(self.requests) > 1:
            wait_s = 0.01 if len(self.requests) == 2 else 3600
            status, details, trailer = errors.to_rpc_status(errors.RateLimitError("limit", retry_after_s=wait_s))
            context.set_trailing_metadata(trailer)
            context.abort(status, details)
        if text == "waits and breaks" and len(self.requests) == 1:
            time.sleep(1.5)
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")
        if text.endswith("Error"):
            kind = getattr(errors, text, None) or type(text, (errors.OverloadedError,), {"code": "newer"})
            status, details, trailer = errors.to_rpc_status(kind("the cause ü", field="prompt"))
            context.set_trailing_metadata(trailer)
            context.abort(status, details)
        yield pb.GenerateResponse(started=pb.Started(request_id="r", seed=request.sampling.seed))
        for choice in range(0 if text in ("short", "limited") else len(request.prompts) * (request.n or 1)):
            yield pb.GenerateResponse(delta=pb.Delta(choice=choice, finish_reason=pb.FINISH_REASON_STOP, trace={}))
        if text in ("breaks at the end", "limited"):
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")

    def Embed(self, request, context):
        self.requests.append(request)
        return pb.EmbedResponse(dimensions=2, embeddings=[{"values": [1, n], "n_tokens": 3} for n in range(2)])

    def Rerank(self, request, context):
        self.requests.append(request)
        return pb.RerankResponse(scores=[-1, 10, 2])


@pytest.fixture
def scripted():
    service, server = Scripted(), grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(service, server)
    service.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield service
    server.stop(0).wait()


def test_a_stream_is_the_answer_that_python_gets(run, pair):
    options = {"prompt": "Hello ü " * 40, "max_tokens": 20, "seed": 7, "logprobs": 2, "n": 2, "ignore_eos": True}
    streamed, phases, answer = run(
        """
        const phases = [], streamed = ["", ""];
        const stream = client.stream({ ...input.options, onProgress: (progress) => phases.push(progress.phase) });
        for await (const delta of stream) {
          streamed[delta.choice] += delta.text;
          delta.tokens.length = 0;
        }
        return [streamed, phases, await stream.result()];
        """,
        options=camel(options),
    )
    expected = pair.client.generate(**options)
    assert streamed == [choice.text for choice in expected.choices]
    for got, choice in zip(answer["choices"], expected.choices, strict=True):
        assert (got["tokens"], got["text"], got["finishReason"]) == (choice.tokens, choice.text, "length")
        assert [entry["top"][1]["logprob"] for entry in got["logprobs"]] == [e.top[1].logprob for e in choice.logprobs]
        assert got.keys() >= camel(vars(choice)).keys()
    trace = answer["trace"]
    assert (trace["route"], trace["decodeEvaluated"], answer["started"]["seed"]) == ("remote", 0, 7)
    assert trace["stateBytes"] > 0 and trace["receipt"]["nTokens"] == expected.trace.prompt_tokens
    assert "prefill" in phases and "$typeName" not in json.dumps(answer)


def test_a_tool_call_and_the_turn_after_it(run, pair):
    answer, next_turn = run(
        """
        const { user, tools, toolChoice } = input;
        const answer = await client.generate({ messages: [user], tools, toolChoice, seed: 1 });
        const result = { role: "tool", tool_call_id: answer.toolCalls[0].id, content: "Sunny" };
        return [answer, await client.detokenize(await client.tokenize({ messages: [user, answer.message, result] }))];
        """,
        user=USER,
        tools=[TOOL],
        toolChoice=NAMED,
    )
    calls = [(call["name"], json.loads(call["arguments"])) for call in answer["toolCalls"]]
    assert (calls, answer["finishReason"]) == ([("weather", {"city": 'Zü"rich'})], "tool_calls")
    assert '{"name": "weather", "arguments": {"city": "Zü\\"rich"}}' in next_turn and "Sunny" in next_turn


def test_tokens_models_and_status(run, pair):
    tokens, text, models, status = run("""
        const tokens = await client.tokenize({ prompt: "né 😀", addSpecial: false });
        return [tokens, await client.detokenize(tokens), await client.models(), await client.status()];
    """)
    assert (tokens, text) == (pair.client.tokenize("né 😀", add_special=False), pair.client.detokenize(tokens))
    assert models == [camel(vars(model)) for model in pair.client.models()]
    assert [(worker["id"], worker["healthy"], worker["resets"]) for worker in status["workers"]] == [
        ("prefill-0", True, 0),
        ("decode-0", True, 0),
    ]


def test_every_way_to_cancel_frees_the_workers(run, pair):
    pair.decode.faults.hold("slow", 0.05)  # so that a stream left running would outlast the script's patience
    outcomes = run("""
        const endless = { prompt: "Hi", ignoreEos: true }, outcomes = {};
        const busy = async () => (await client.status()).workers.some((worker) => worker.slotsBusy);
        async function until(held, complaint) {
          const limit = Date.now() + 30_000;
          while ((await busy()) !== held) if (Date.now() > limit) throw new Error(complaint);
        }
        async function end(way, interrupt, { on = client, ...options } = {}) {
          const stream = on.stream({ ...endless, ...options });
          await stream.next();
          await until(true, "no slot was held");
          const loop = await failure(async () => { for await (const _ of stream) if (interrupt(stream)) break; });
          outcomes[way] = [loop?.name, (await failure(() => stream.result())).name];
          await until(false, way);
        }
        const controller = new AbortController(), late = new AbortController(), other = new Client(input.address);
        await end("break", () => true);
        await end("cancel", (stream) => void setTimeout(() => stream.cancel()));
        await end("abort", () => controller.abort(), { signal: controller.signal });
        await end("late", () => late.abort(new DOMException("late", "TimeoutError")), { signal: late.signal });
        await end("close", () => other.close(), { on: other });
        const before = (await client.status()).requests;
        outcomes.aborted = (await failure(() => client.generate({ ...endless, signal: controller.signal }))).name;
        outcomes.closed = (await failure(() => other.models())).name;
        outcomes.sent = (await client.status()).requests - before;
        outcomes.timeout = (await failure(() => client.generate({ ...endless, timeoutMs: 100 }))).name;
        return outcomes;
    """)
    assert outcomes == {
        "break": [None, "CancelledError"],
        "cancel": [None, "CancelledError"],
        "abort": ["CancelledError"] * 2,
        "late": ["DeadlineExceededError"] * 2,
        "close": ["CancelledError"] * 2,
        "aborted": "CancelledError",
        "closed": "CancelledError",
        "sent": 0,
        "timeout": "DeadlineExceededError",
    }


def test_the_clusters_refusals_are_typed(run):
    failures = run("""
        const requests = [{ prompt: "Hi", maxTokens: -1 }, { prompt: "a".repeat(20_000) }, { prompt: "a".repeat(4e7) }];
        return Promise.all(requests.map((request) => failure(() => client.generate(request))));
    """)
    assert [(failure["name"], failure["code"], failure["field"]) for failure in failures] == [
        ("InvalidRequestError", "invalid_request", "max_tokens"),
        ("ContextLengthError", "context_length_exceeded", "prompt"),
        ("RequestTooLargeError", "request_too_large", ""),
    ]


def test_a_stream_resumes_through_another_coordinator(run, pair, module_rig, closed_address):
    doomed = module_rig.coordinator([pair.prefill, pair.decode], route="remote")
    doomed.wait_ready()
    pair.decode.faults.hold("slow", 0.02)  # until the kill
    threading.Thread(target=lambda: (doomed.child.process.wait(), pair.decode.faults.heal()), daemon=True).start()
    options = {"prompt": ["first " * 60, "second"], "n": 2, "regex": "[😀-😏]{15,20}"}
    answer, nobody = run(
        """
        const stream = new Client([input.closed, input.doomed, input.address]).stream(input.options);
        for (let count = 0; count < 10; count++) await stream.next();
        process.kill(input.pid, "SIGKILL");
        const answer = await stream.result();
        return [answer, await failure(() => new Client(input.closed, { connectTimeoutMs: 0 }).status())];
        """,
        options=options,
        closed=closed_address,
        doomed=doomed.address,
        pid=doomed.child.process.pid,
    )
    expected = pair.client.generate(**options, seed=answer["started"]["seed"])
    assert [(c["tokens"], c["text"]) for c in answer["choices"]] == [(c.tokens, c.text) for c in expected.choices]
    assert sum(choice["trace"]["replayed"] for choice in answer["choices"]) > 0
    assert nobody["name"] == "UnavailableError" and closed_address in nobody["message"]


def test_keys_and_certificates(node, rig, tiny, tmp_path):
    command = [sys.executable, "-m", "kvrelay_cli", "certs", "127.0.0.1,node.test", "--out", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    folder = tmp_path / "127.0.0.1"
    rig.worker(tiny(), "both", tls_dir=folder)
    coordinator = rig.coordinator(tls_dir=folder, api_key_file=tmp_path / "api.key", operator_grpc="127.0.0.1:0")
    coordinator.wait_ready()
    outcomes = node.run(
        """
        const [ca, cert, key] = ["ca.crt", "tls.crt", "tls.key"].map((name) => readFileSync(`${input.folder}/${name}`));
        const { apiKey, front, mutual } = input;
        const attempt = (address, options) =>
          new Client(address, { connectTimeoutMs: 0, ...options })
            .generate({ prompt: "Hi", maxTokens: 2, ignoreEos: true })
            .then((answer) => `${answer.tokens.length} tokens`, (error) => `${error.name}: ${error.message}`);
        return {
          key: await attempt(front, { apiKey, tls: { ca } }),
          name: await attempt(front, { apiKey, tls: { ca, serverName: "node.test" } }),
          certificate: await attempt(mutual, { tls: { ca, cert, key } }),
          noKey: await attempt(front, { tls: { ca } }),
          wrongKey: await attempt(front, { apiKey: "wrong", tls: { ca } }),
          wrongName: await attempt(front, { apiKey, tls: { ca, serverName: "127.0.0.2" } }),
          unknownAuthority: await attempt(front, { apiKey, tls: true }),
          noTls: await attempt(front, { apiKey }),
          noCertificate: await attempt(mutual, { apiKey, tls: { ca } }),
        };
        """,
        folder=str(folder),
        apiKey=(tmp_path / "api.key").read_text(),
        front=coordinator.address,
        mutual=coordinator.options["operator_grpc"],
    )
    expected = dict.fromkeys(["key", "name", "certificate"], "2 tokens") | {
        "noKey": "AuthenticationError",
        "wrongKey": "AuthenticationError",
        "wrongName": "UnavailableError.*does not match certificate",
        "unknownAuthority": "UnavailableError.*(verify|self-signed)",
        "noTls": "UnavailableError.*need TLS",
        "noCertificate": "UnavailableError.*certificate",
    }
    assert {name: text for name, text in outcomes.items() if not re.match(expected[name], text)} == {}


@pytest.mark.optin
def test_a_frozen_coordinator_is_given_up(run, pair, module_rig):
    """Once in mid-stream, which takes a lost ping, and once as a host that accepts a connection and says nothing."""
    frozen = module_rig.coordinator([pair.prefill, pair.decode])
    frozen.wait_ready()
    pair.decode.faults.hold("slow", 0.02)
    options = {"prompt": "Hi", "max_tokens": 60, "ignore_eos": True, "seed": 3}
    try:
        answers = run(
            """
            const stream = new Client([input.frozen, input.address]).stream(input.options);
            await stream.next();
            process.kill(input.pid, "SIGSTOP");
            return [await stream.result(), await new Client([input.frozen, input.address]).generate(input.options)];
            """,
            options=camel(options),
            frozen=frozen.address,
            pid=frozen.child.process.pid,
        )
    finally:
        frozen.kill()
    assert [answer["tokens"] for answer in answers] == [pair.client.generate(**options).tokens] * 2
    assert answers[0]["trace"]["replayed"] > 0


def test_options_make_the_requests_that_python_makes(node, scripted):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city":"ü"}'}}
    messages = [
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": {}}}]
    hidden = {"type": "function", "function": {"name": "f", "strict": True, "defer_loading": True}}
    found = {"role": "tool", "content": [{"type": "tool_reference", "name": "f"}]}
    numbers = """repeat_last_n typical_p top_n_sigma min_keep xtc_probability xtc_threshold dynatemp_range mirostat_eta
        dynatemp_exponent dry_multiplier dry_base dry_allowed_length dry_penalty_last_n mirostat_tau"""
    cases = [
        {"prompt": "Hi", "temperature": 0, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 0, "stop": "END"},
        {"prompt": [1, 2], "presence_penalty": 1, "frequency_penalty": -1, "repeat_penalty": 1.5, "regex": "a+"},
        {"prompt": ["a", [3]], "logit_bias": {4: -1}, "ignore_eos": True, "n": 2, "logprobs": 0, "grammar": "g"},
        {"messages": messages, "tools": tools, "tool_choice": NAMED, "parallel_tool_calls": False, "seed": 1},
        {"messages": [USER], "tool_choice": "none", "chat_template_kwargs": '{"a": 1}', "json_schema": {}, "seed": 1},
        {"prompt": "Hi", "decode_worker": "d", "prefill_worker": "p", "seed": 1},
        {"prompt": "Hi", "model": "m", "max_tokens": 9, "cache_salt": "s", "stop": ["a", "b"], "n": None, "seed": -1},
        {"messages": [USER], "reasoning_effort": "low", "reasoning_budget": 0, "seed": 1},
        {"messages": [USER], "continue_final_message": True, "window": 512, "keep": 4, "seed": 1},
        {"messages": [found], "tools": [hidden], "allowed_tools": ["f"], "add_generation_prompt": False, "seed": 1},
        {"prompt": [1, 2, "a", "b", 3], "text_bias": {"ü": -2}, "min_tokens": 2, "stop_token_ids": [5], "priority": -1},
        {"prompt": ["a", ["b", 4]], "prompt_logprobs": 0, "n_indent": 2, "t_max_predict_ms": 9, "mirostat": 2},
        {"prompt": "Hi", "json_schema": {}, "strict": False, "samplers": ["dry"], "post_sampling_probs": True},
        {"prompt": "Hi", "dry_sequence_breakers": [], **dict.fromkeys(numbers.split(), 1)},
    ]
    assert {name for case in cases for name in case} >= _requests.GenerateOptions.__annotations__.keys()
    script = "for (const options of input.cases) await new Client(input.address).generate(options);"
    node.run(script, address=scripted.address, cases=[camel(case) for case in cases])
    assert scripted.requests == [_requests.generate(case.pop("prompt", None), case) for case in cases]


def test_an_infill_and_a_schema_with_a_bigint_reach_the_server(node, scripted):
    script = """
        const prompt = { prefix: "a", suffix: "b", middle: undefined, files: [{ name: "f.c", text: "c" }] };
        await new Client(input.address).generate({ prompt, jsonSchema: { enum: [2n ** 63n - 1n, -5n, "5"] } });
    """
    node.run(script, address=scripted.address)
    (request,) = scripted.requests
    assert request.prompts == _requests.generate(Infill("a", "b", files=[("f.c", "c")]), {}).prompts
    assert json.loads(request.constraint.json_schema) == {"enum": [2**63 - 1, -5, "5"]}


def test_embed_and_rerank_ask_and_answer_as_in_python(node, scripted):
    script = """
        const client = new Client(input.address);
        return [
          await client.embed(["a", [1, "b"]], { model: "m", dimensions: 2, normalize: -1, priority: 1 }),
          await client.rerank("q", ["a", "b", "c"], { priority: -1 }),
        ];
    """
    embedded, ranked = node.run(script, address=scripted.address)
    with Client(scripted.address) as client:
        assert embedded == camel(vars(client.embed(["a", [1, "b"]], model="m", dimensions=2, normalize=-1, priority=1)))
        assert ranked["order"] == client.rerank("q", ["a", "b", "c"], priority=-1).order == [1, 2, 0]
    assert scripted.requests[:2] == scripted.requests[2:]
    assert (embedded["vectors"], embedded["nTokens"]) == ([[1, 0], [1, 1]], 6)


def test_a_template_and_the_numbers_of_a_full_context(run, pair):
    script = """
        const error = await client.generate({ prompt: Array(20000).fill(9) }).catch((error) => error);
        const text = await client.applyTemplate({ messages: [input.user] });
        return [error.promptTokens, error.contextTokens, text, (await client.describeModel()).chatTemplate];
    """
    (model,), text = pair.client.models(), pair.client.apply_template(messages=[USER])
    assert run(script, user=USER) == [20000, model.context_tokens, text, template("hermes")]


def test_images_keys_and_large_numbers_reach_the_server(node, scripted):
    seed = node.run(
        """
        const content = [
          { type: "text", text: "Which?" },
          { type: "image", image: Buffer.from("PNG") },
          { type: "image_url", image_url: { url: "data:image/png;base64,AA==", detail: "low" } },
        ];
        const options = { seed: 2n ** 63n - 1n, timeoutMs: Number.MAX_SAFE_INTEGER };
        const client = new Client(input.address, { apiKey: "k-1\\n" });
        return String((await client.generate({ messages: [{ role: "user", content }], ...options })).started.seed);
        """,
        address=scripted.address,
    )
    parts = [{"text": "Which?"}, {"image": b"PNG"}, {"image_url": "data:image/png;base64,AA=="}]
    assert scripted.requests[0].prompts[0].chat.messages == [pb.ChatMessage(role="user", parts=parts)]
    assert (int(seed), scripted.metadata[0]["authorization"]) == (2**63 - 1, "Bearer k-1")


def test_the_errors_are_those_of_the_python_sdk(node, scripted):
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.KvrelayError)]
    kinds = [kind for kind in kinds if kind.code not in ("cluster_start", "configuration")]  # no server sends these
    parents, failures = node.run(
        """
        const client = new Client(input.address), failures = {};
        for (const prompt of input.prompts) failures[prompt] = await failure(() => client.generate({ prompt }));
        const kinds = Object.entries(kvrelay).filter(([name]) => name.endsWith("Error"));
        return [Object.fromEntries(kinds.map(([name, kind]) => [name, Object.getPrototypeOf(kind).name])), failures];
        """,
        address=scripted.address,
        prompts=(prompts := [*(kind.__name__ for kind in kinds), "NewerError", "short", "breaks at the end"]),
    )
    assert parents == {kind.__name__: kind.__base__.__name__ for kind in kinds} | {"KvrelayError": "Error"}
    for name, code in [(kind.__name__, kind.code) for kind in kinds]:
        assert failures[name] == {"name": name, "code": code, "field": "prompt", "message": "the cause ü"}
    assert (failures["NewerError"]["name"], failures["NewerError"]["code"]) == ("OverloadedError", "newer")
    assert ("ended before" in failures["short"]["message"], failures["breaks at the end"]) == (True, None)
    assert len(scripted.requests) == len(prompts)


def test_a_broken_stream_waits_for_its_keys_limit_but_not_for_long(node, scripted):
    script = """
        const client = new Client(input.address);
        return await client.generate({ prompt: "limited" }).catch((error) => [error.name, error.retryAfterMs]);
        """
    assert node.run(script, address=scripted.address) == ["RateLimitError", 3_600_000]
    assert [request.HasField("resume") for request in scripted.requests] == [False, True, True]


def test_the_wait_at_a_coordinator_does_not_count_as_failing(node, scripted, closed_address):
    script = """
        const now = performance.now.bind(performance);
        performance.now = () => 100 * now();
        // By this clock the coordinator waits for 150 s, and a busy machine may take many to refuse a connection.
        const client = new Client(input.addresses, { connectTimeoutMs: 120_000 });
        return (await client.generate({ prompt: "waits and breaks" })).finishReason;
    """
    assert node.run(script, addresses=f"{closed_address},{scripted.address}") == "stop"
    assert len(scripted.requests) == 2


def test_mistakes_are_named_before_anything_is_sent(node, scripted):
    mistakes = {
        'generate("Hi")': "options must be a plain object",
        "generate({})": "give either a prompt or messages",
        'generate({ prompt: "Hi", max_tokens: 1 })': 'did you mean "maxTokens"',
        'generate({ prompt: "Hi", maxTokens: 1.5 })': "maxTokens is not valid",
        'generate({ prompt: "Hi", temperature: NaN })': "temperature is not valid",
        'generate({ prompt: "Hi", seed: 2n ** 63n })': "seed is not valid",
        'generate({ prompt: "Hi", logitBias: new Map([[1, 1]]) })': "logitBias is not valid",
        'generate({ prompt: "Hi", regex: /a/ })': "regex is not valid",
        'generate({ prompt: "Hi", regex: "a", grammar: "b" })': "give only one of grammar and regex",
        'generate({ prompt: "Hi", tools: [] })': "tools needs messages",
        'generate({ prompt: "Hi", timeoutMs: -1 })': "timeoutMs must be",
        'generate({ prompt: [{ role: "user", content: "Hi" }] })': "pass a chat as messages",
        "generate({ prompt: [2 ** 31] })": "prompt is not valid",
        'generate({ messages: [{ role: "user", text: "Hi" }] })': "messages[0] is not valid: content is missing",
        'generate({ messages: [{ role: "user", content: [{ type: "image", image: "a.png" }] }] })': "a file's bytes",
        'generate({ messages: [], toolChoice: "any" })': "toolChoice is not valid",
        'detokenize(["a"])': "tokens is not valid",
    }
    mistakes = {f"client.{call}": cause for call, cause in mistakes.items()} | {
        'new Client("http://127.0.0.1:1")': "host:port",
        'new Client(input.address, { apiKey: "secret\\u00e9" })': "apiKey must be printable",
        'new Client(input.address, { tls: { ca: "ca.pem" } })': "not its path",
    }
    calls = ", ".join(f"() => {call}" for call in mistakes)
    script = f"const client = new Client(input.address); return Promise.all([{calls}].map(failure));"
    for cause, failure in zip(mistakes.values(), node.run(script, address=scripted.address), strict=True):
        assert cause in failure["message"] and failure["name"] in ("TypeError", "InvalidRequestError")
    assert scripted.requests == []


def test_the_manuals_examples_pass_the_compiler(node):
    pages = (ROOT / "docs" / "typescript.md").read_text() + (PACKAGE / "README.md").read_text()
    examples = re.findall(r"```ts\n(.*?)```", pages, re.DOTALL)
    wrong = """
        import { Client } from "kvrelay-sdk";
        // @ts-expect-error: so the types are there, and are not `any`
        const route: number = (await new Client().generate({ prompt: "Hi" })).trace.route;
    """
    assert examples
    for index, example in enumerate([*examples, wrong]):
        (node.folder / f"example{index}.ts").write_text(example)
    options = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"]
    options += ["--typeRoots", PACKAGE / "node_modules" / "@types"]
    node.execute(program("node"), PACKAGE / "node_modules" / ".bin" / "tsc", *options, *node.folder.glob("*.ts"))


def test_the_package_is_formatted_and_its_lock_names_no_registry(node):
    node.npm("run", "check", cwd=PACKAGE)
    locked = json.loads((PACKAGE / "package-lock.json").read_text())["packages"]
    assert [name for name, package in locked.items() if "resolved" in package] == []
