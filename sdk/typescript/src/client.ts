// The client's methods. One client serves any number of calls at once.

import { create, type DescMessage, type MessageShape } from "@bufbuild/protobuf";

import type { Completion, Embeddings, Model, ModelDescription, Ranking, Status } from "./answers.js";
import { plain, toEmbeddings, toRanking } from "./answers.js";
import { Coordinators, type Method } from "./coordinators.js";
import { KvrelayError } from "./errors.js";
import { given } from "./fields.js";
import { InferenceService } from "./gen/kvrelay/v1/inference_pb.js";
import type {
  CallOptions,
  ClientOptions,
  DetokenizeOptions,
  EmbedOptions,
  GenerateOptions,
  ModelOptions,
  Prompt,
  RerankOptions,
  TemplateOptions,
  TokenizeOptions,
} from "./options.js";
import { Redial } from "./redial.js";
import * as requests from "./requests.js";
import { Stream } from "./stream.js";

const { method } = InferenceService;

/** Calls a cluster, through whichever of its coordinators answers. */
export class Client {
  readonly #coordinators: Coordinators;

  /** `address` is one coordinator's host:port, or several, in an array or with commas. */
  constructor(address: string | readonly string[] = "127.0.0.1:50051", options: ClientOptions = {}) {
    this.#coordinators = new Coordinators(address, options);
  }

  /** The deltas of an answer, as they come. */
  stream(options: GenerateOptions): Stream {
    return new Stream(requests.generate(options), new Redial(this.#coordinators, options), options.onProgress);
  }

  /** The whole answer. */
  async generate(options: GenerateOptions): Promise<Completion> {
    return this.stream(options).result();
  }

  /** The tokens that `generate` would evaluate for a prompt or for messages. */
  async tokenize(options: TokenizeOptions): Promise<number[]> {
    return (await this.#ask(method.tokenize, requests.tokenize(options), options)).tokens;
  }

  async detokenize(tokens: readonly number[], options: DetokenizeOptions = {}): Promise<string> {
    return (await this.#ask(method.detokenize, requests.detokenize(tokens, options), options)).text;
  }

  /** The text that the model's template makes of a chat. */
  async applyTemplate(options: TemplateOptions): Promise<string> {
    return (await this.#ask(method.tokenize, requests.applyTemplate(options), options)).text;
  }

  /** A vector for each input: text, token ids, or an array of either. */
  async embed(inputs: Prompt | readonly Prompt[], options: EmbedOptions = {}): Promise<Embeddings> {
    return toEmbeddings(await this.#ask(method.embed, requests.embed(inputs, options), options));
  }

  /** Scores how well each document answers the query. */
  async rerank(query: string, documents: readonly string[], options: RerankOptions = {}): Promise<Ranking> {
    return toRanking(await this.#ask(method.rerank, requests.rerank(query, documents, options), options));
  }

  /** The model's chat template and its default sampling options. */
  async describeModel(options: ModelOptions = {}): Promise<ModelDescription> {
    return plain(await this.#ask(method.describeModel, requests.describeModel(options), options));
  }

  async models(options: CallOptions = {}): Promise<Model[]> {
    given(options, requests.CALL_OPTIONS);
    return plain((await this.#ask(method.listModels, create(method.listModels.input), options)).models);
  }

  async status(options: CallOptions = {}): Promise<Status> {
    given(options, requests.CALL_OPTIONS);
    return plain(await this.#ask(method.getStatus, create(method.getStatus.input), options));
  }

  /** Cancels the calls in progress. An idle client does not keep a process alive, closed or not. */
  close(): void {
    this.#coordinators.close();
  }

  async #ask<Input extends DescMessage, Output extends DescMessage>(
    unary: Method<Input, Output>,
    request: MessageShape<Input>,
    options: CallOptions,
  ): Promise<MessageShape<Output>> {
    let answer: MessageShape<Output> | undefined;
    for await (answer of new Redial(this.#coordinators, options).responses(unary, () => request));
    if (!answer) throw new KvrelayError("the call ended with no answer");
    return answer;
  }
}
