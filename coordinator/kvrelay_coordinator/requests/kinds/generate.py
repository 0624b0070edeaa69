"""Generate: answers for one or more prompts. Each choice is a job."""

import secrets
from collections.abc import Sequence

from blake3 import blake3

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Reason
from kvrelay_common.sampling import merged, needs_full_sampling
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle import validation
from kvrelay_coordinator.core.lifecycle.attempt import Abort
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.window import Window, window_of
from kvrelay_coordinator.core.placement.eligibility import check_servable
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.choice import Admitted, Choice
from kvrelay_coordinator.requests.driver import Driver
from kvrelay_coordinator.requests.job import Job, Request, Services
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.preparer import Prepared
from kvrelay_coordinator.requests.teams import sight


class _DrivenChoice(Choice):
    """A choice as the runner sees it. Each attempt has a Driver."""

    async def attempt(self, placement: Placement) -> Abort | None:
        return await Driver(self, placement).run()

    async def before_retry(self, abort: Abort) -> None:
        if abort.fault.reason is Reason.SLOW_READER:
            await self.admitted.outbox.drained()
        self.renew_demand()


def _check_scorable(prepared: Prepared, window: Window | None) -> None:
    """Raises InvalidRequestError unless each of the prompt's tokens has a logprob."""
    if prepared.images:
        raise InvalidRequestError("a prompt with images has no prompt_logprobs", field="prompt_logprobs")
    if window and len(prepared.response.tokens) > window.size:
        message = f"prompt_logprobs needs the whole prompt, which does not fit the window of {window.size} tokens"
        raise InvalidRequestError(message, field="prompt_logprobs")


class Generate(Request):
    """Once it is prepared, `started` is its first event, and the others come through `outbox`."""

    def __init__(self, services: Services, record: Record, request: pb.GenerateRequest) -> None:
        validation.check_request(request)
        if request.HasField("prompt_logprobs") and request.prefill_worker not in ("", request.decode_worker):
            raise InvalidRequestError("a prompt that is handed off has no prompt_logprobs", field="prefill_worker")
        super().__init__(services, record, request.resume.started.model or request.model)
        record.request_id = request.resume.started.request_id or record.request_id
        self._request, self._n = request, validation.choices_per_prompt(request)
        self._indexes = set(range(len(request.prompts) * self._n)) - set(request.resume.finished)
        self.n_jobs, self.is_resumed = len(self._indexes), request.HasField("resume")
        self.started = pb.Started(request_id=record.request_id, seed=self._seed())
        self.priority = request.priority
        self.outbox = Outbox(
            self.n_jobs,
            items_per_token=1 + request.HasField("logprobs") + request.logprobs,
            items_per_prompt_token=1 + request.prompt_logprobs,
        )
        self._choices: list[Choice] = []
        resume = request.resume
        has_output = resume.finished or resume.prompt_logprobs or any(each.ids for each in resume.delivered.values())
        # A resumed stream goes on with its weights, unless it has had nothing from them, and its client takes others.
        self._is_pinned = self.is_resumed and bool(has_output or not request.rebind)

    @property
    def may_rebind(self) -> bool:
        is_free = self._request.rebind and not (self._is_pinned or self._request.decode_worker)
        return is_free and not any(choice.has_spoken for choice in self._choices)

    def rebound(self) -> None:
        self.outbox.restart(self.started)

    def fail(self, error: KvrelayError) -> None:
        for choice in self._choices:
            choice.pacer.flush()
        self.outbox.fail(error)

    async def make_jobs(self) -> Sequence[Job]:
        request, started, config = self._request, self.started, self.services.config
        binding = await self._bind()
        started.model, started.weights = binding.model, binding.weights
        started.system_fingerprint = binding.system_fingerprint
        validation.check_bias_tokens(request.sampling, binding.n_vocab)
        window = window_of(request.window, Window(config.window, config.keep), binding)
        admitted = Admitted(request, started, self.outbox, self.services.metrics.meters(binding.model), window, self._n)
        choices, lengths, digest = [], [], blake3()
        for number, prompt in enumerate(request.prompts):
            asked = wpb.PrepareRequest(prompt=prompt, constraint=request.constraint)
            asked.context_tokens = 0 if window else binding.context_tokens
            asked.text_bias.update(request.sampling.text_bias)
            prepared = await self.services.preparer.prepare(binding, asked)
            demand = self._demand(binding, prompt, prepared, window)
            lengths.append(demand.prompt.n_tokens)
            digest.update(demand.prompt.under(binding.weights.encode()).pages[-1])
            for index in sorted(self._indexes.intersection(range(number * self._n, (number + 1) * self._n))):
                choices.append(await self._choice(index, demand, admitted, prepared))
        started.prompt_tokens[:] = lengths  # at once, since a front may read them while the request is bound again
        started.prompts_digest = digest.hexdigest(16)
        if self._is_pinned and request.resume.started.prompts_digest not in ("", started.prompts_digest):
            raise InvalidRequestError("the prompt is not the one that the broken stream had", field="resume")
        self._choices = choices
        return choices

    def one_for_each_prompt(self, jobs: Sequence[Job]) -> Sequence[Job]:
        return list({job.index // self._n: job for job in reversed(jobs)}.values())

    def _seed(self) -> int:
        if self.is_resumed:
            return self._request.resume.started.seed
        # Small enough to survive JSON in any language.
        return self._request.sampling.seed if self._request.sampling.HasField("seed") else secrets.randbits(53)

    async def _bind(self) -> Binding:
        request, weights = self._request, self._request.resume.started.weights if self._is_pinned else ""
        if not (request.decode_worker or request.prefill_worker):
            return await self.bind(self.model, weights)
        key, fleet = self.record.key, self.services.fleet
        named = await self.services.preparer.wait_for(
            lambda: catalog.named_workers(request, sight.own_workers(key, fleet.views)), key=key
        )
        return await self.bind(named.model, weights or named.weights)

    def _demand(self, binding: Binding, prompt: pb.Prompt, prepared: Prepared, window: Window | None) -> Demand:
        request = self._request
        keys = PromptKeys(prepared.response.tokens, request.cache_salt)
        n_prompt, context_tokens = keys.n_tokens, binding.context_tokens
        if request.HasField("prompt_logprobs"):
            _check_scorable(prepared, window)
        if window:
            n_prompt, context_tokens = min(n_prompt, window.size), max(binding.rotation_tokens, window.size + 1)
        is_full = needs_full_sampling(merged(prepared.response.sampling, request.sampling))
        return Demand(
            binding,
            keys,
            max_tokens=validation.token_budget(request, prompt, n_prompt, context_tokens),
            window_tokens=window.size if window else 0,
            projector=prepared.projector,
            features=frozenset([wpb.FEATURE_FULL_SAMPLING] if is_full else []),
            decode_worker=request.decode_worker,
            prefill_worker=request.prefill_worker,
            priority=self.priority,
            caller=self.record.caller,
        )

    async def _choice(self, index: int, demand: Demand, admitted: Admitted, prepared: Prepared) -> Choice:
        choice, delivered = _DrivenChoice(self, index, demand, admitted, prepared), self._request.resume.delivered
        if index in delivered:
            choice.replay((await self.services.preparer.spell(demand.binding, list(delivered[index].ids))).tokens)
        choice.renew_demand()
        check_servable(choice.demand, self.services.fleet.views)
        return choice
