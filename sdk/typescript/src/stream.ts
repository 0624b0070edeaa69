// One Generate. It keeps all that was delivered, which is all that another coordinator needs to go on.

import { create } from "@bufbuild/protobuf";

import { plain, toChoice, toDelta, type Completion, type Delta, type Progress, type Started } from "./answers.js";
import { CancelledError, KvrelayError } from "./errors.js";
import * as pb from "./gen/kvrelay/v1/inference_pb.js";
import type { Redial } from "./redial.js";

const isFinished = (deltas: Delta[]) => deltas.at(-1)?.finishReason !== undefined;

/** The deltas of one request, which is sent at the first read. If its coordinator dies, another takes over. */
export class Stream implements AsyncIterableIterator<Delta> {
  readonly #request: pb.GenerateRequest;
  readonly #redial: Redial;
  readonly #reader: AsyncGenerator<Delta, undefined>;
  readonly #choices: Delta[][] = [];
  #started?: pb.Started;
  #failure?: unknown;
  #cancelled = false;

  /** Use Client.stream. */
  constructor(request: pb.GenerateRequest, redial: Redial, onProgress?: (progress: Progress) => void) {
    this.#request = request;
    this.#redial = redial;
    this.#reader = this.#read(onProgress);
  }

  /** Set once the coordinator has admitted the request. */
  get started(): Started | undefined {
    return this.#started && plain(this.#started);
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  next(): Promise<IteratorResult<Delta, undefined>> {
    return this.#reader.next();
  }

  /** Called when a loop is left early. */
  return(): Promise<IteratorResult<Delta, undefined>> {
    this.#cancelled = true;
    this.#redial.cancel(); // first, since a generator makes `return` wait for a read in progress
    return this.#reader.return(undefined);
  }

  /** Ends the iteration, with no error, and frees the workers. */
  cancel(): void {
    void this.return();
  }

  /** Reads to the end, and returns the whole answer, with what was already read. */
  async result(): Promise<Completion> {
    while (!(await this.next()).done);
    if (!this.#isComplete) throw this.#failure ?? new CancelledError("the stream was cancelled");
    const choices = this.#choices.map(toChoice);
    const { index: _, ...first } = choices[0]!;
    return { ...first, started: this.started!, choices };
  }

  get #isComplete(): boolean {
    return this.#started !== undefined && this.#choices.every(isFinished);
  }

  async *#read(onProgress?: (progress: Progress) => void): AsyncGenerator<Delta, undefined> {
    try {
      for await (const { event } of this.#redial.responses(pb.InferenceService.method.generate, () => this.#rest())) {
        if (event.case === "delta") {
          this.#choices[event.value.choice]!.push(toDelta(event.value));
          yield toDelta(event.value); // a copy, since a change to the record would change a resumed answer
        } else if (event.case === "progress") {
          onProgress?.(plain(event.value));
        } else if (event.case === "started" && this.#choices.every((deltas) => !deltas.length)) {
          // Until the first delta, the model's weights may still be replaced.
          this.#started = event.value;
          const count = this.#request.prompts.length * (this.#request.n ?? 1);
          this.#choices.splice(0, count, ...Array.from({ length: count }, () => []));
        }
      }
      if (!this.#isComplete) throw new KvrelayError("the stream ended before its answer did");
    } catch (error) {
      if (this.#cancelled || this.#isComplete) return;
      throw (this.#failure = error);
    }
  }

  /** The request for all that has not been delivered. */
  #rest(): pb.GenerateRequest | undefined {
    if (this.#isComplete) return undefined;
    if (!this.#started) return this.#request;
    const resume = create(pb.ResumeSchema, { started: this.#started });
    for (const [index, deltas] of this.#choices.entries()) {
      if (isFinished(deltas)) {
        resume.finished.push(index);
        continue;
      }
      resume.delivered[index] = create(pb.TokenIdsSchema, { ids: deltas.flatMap((delta) => delta.tokens) });
      const scored = deltas.reduce((sum, delta) => sum + delta.promptLogprobs.length, 0);
      if (scored) resume.promptLogprobs[index] = scored;
      const mu = deltas.at(-1)?.mirostatMu;
      if (mu !== undefined) resume.mirostatMu[index] = mu;
    }
    return { ...this.#request, resume };
  }
}
