// One request, over as many connections as it takes: which coordinator to call, when to call again, when to give up.

import { setTimeout as sleep } from "node:timers/promises";

import type { DescMessage, MessageShape } from "@bufbuild/protobuf";

import { CallFailure, type Coordinators, type Method } from "./coordinators.js";
import { CancelledError, DeadlineExceededError, fromStatus, isTransportFailure, RateLimitError } from "./errors.js";
import { duration } from "./fields.js";
import type { CallOptions } from "./options.js";

const MAX_INTERRUPTIONS = 6;
/** A try that lasts longer than this had a connection, since an attempt at one is given up sooner. */
const CONNECTED_MS = 6000;

export class Redial {
  readonly #coordinators: Coordinators;
  readonly #callers: AbortSignal | undefined;
  readonly #own = new AbortController();
  readonly #deadlineMs: number;
  #index: number;
  #patienceMs: number;
  #failures = 0;
  #failingSinceMs = 0;
  #failedMs = 0;
  #interruptions = 0;
  /** How long it may still wait for its key's limits. Only a stream that has begun waits. */
  #limitPatienceMs = 0;

  constructor(coordinators: Coordinators, options: CallOptions) {
    this.#coordinators = coordinators;
    this.#callers = options.signal;
    this.#deadlineMs = performance.now() + duration(options.timeoutMs ?? Infinity, "timeoutMs");
    this.#index = coordinators.preferred;
    this.#patienceMs = coordinators.connectMs;
  }

  cancel(): void {
    this.#own.abort(new Error("the stream was cancelled"));
  }

  /** The responses of every try. Before each, `remaining` gives the request for what is still to come, if anything. */
  async *responses<Input extends DescMessage, Output extends DescMessage>(
    method: Method<Input, Output>,
    remaining: () => MessageShape<Input> | undefined,
  ): AsyncGenerator<MessageShape<Output>, void> {
    const { signal } = this.#own;
    const abort = () => this.#own.abort(this.#callers?.reason);
    if (this.#callers?.aborted) abort();
    this.#callers?.addEventListener("abort", abort);
    const untrack = this.#coordinators.track(this.#own);
    try {
      for (let request = remaining(); request; request = remaining()) {
        this.#throwIfAborted();
        try {
          for await (const response of this.#coordinators.call(this.#index, method, request, signal, this.#leftMs)) {
            this.#throwIfAborted(); // responses that were already buffered
            this.#connected();
            yield response;
          }
          return;
        } catch (error) {
          this.#throwIfAborted();
          if (!(error instanceof CallFailure)) throw error;
          await sleep(this.#failed(error), undefined, { signal }).catch(() => {});
        }
      }
    } finally {
      untrack();
      this.#callers?.removeEventListener("abort", abort);
    }
  }

  get #leftMs(): number {
    return Math.max(this.#deadlineMs - performance.now(), 0);
  }

  #throwIfAborted(): void {
    if (!this.#own.signal.aborted) return;
    const cause: unknown = this.#own.signal.reason;
    const { name, message } = cause instanceof Error ? cause : new Error("the call was cancelled");
    throw new (name === "TimeoutError" ? DeadlineExceededError : CancelledError)(message, { cause });
  }

  #connected(): void {
    this.#coordinators.preferred = this.#index;
    this.#patienceMs = this.#limitPatienceMs = this.#coordinators.resumeMs;
    this.#failures = 0;
  }

  /** Returns how long to pause before the next try, or throws the typed error. */
  #failed({ status }: CallFailure): number {
    if (!isTransportFailure(status)) {
      const error = fromStatus(status);
      const waitMs = error instanceof RateLimitError ? error.retryAfterMs : 0;
      if (!waitMs || waitMs > this.#limitPatienceMs) throw error;
      this.#limitPatienceMs -= waitMs;
      return Math.min(waitMs, this.#leftMs);
    }
    const { addresses } = this.#coordinators;
    const nowMs = performance.now();
    if (this.#failures && nowMs - this.#failedMs > CONNECTED_MS && this.#interruptions < MAX_INTERRUPTIONS) {
      // It waited at a coordinator, as for a model to load. The others may have come back meanwhile.
      this.#failures = 0;
      this.#interruptions++;
    }
    this.#failedMs = nowMs;
    if (this.#failures++ === 0) this.#failingSinceMs = nowMs;
    this.#index = (this.#index + 1) % addresses.length;
    if (this.#leftMs === 0) throw new DeadlineExceededError("the deadline passed while no coordinator answered");
    if (this.#failures % addresses.length) return 0;
    if (nowMs - this.#failingSinceMs >= this.#patienceMs) {
      throw this.#coordinators.unavailable(status.details);
    }
    return 50 + Math.random() * 100;
  }
}
