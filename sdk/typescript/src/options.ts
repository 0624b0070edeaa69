// What a caller passes in.

import type { Progress } from "./answers.js";
import type { Message, Tool } from "./messages.js";

export interface TlsOptions {
  /** The authorities to trust, as PEM. Default: Node's own. */
  ca?: string | Uint8Array;
  /** A client certificate and its private key, as PEM. */
  cert?: string | Uint8Array;
  key?: string | Uint8Array;
  /** The name to expect in the server's certificate. Default: the address's host. */
  serverName?: string;
}

export interface ClientOptions {
  /** Sent with each call as `authorization: Bearer KEY`. */
  apiKey?: string;
  tls?: boolean | TlsOptions;
  /** How long a call tries again while no coordinator answers. Default: 1,000. */
  connectTimeoutMs?: number;
  /** The same for a stream that broke. Default: 15,000. */
  resumeTimeoutMs?: number;
}

export interface CallOptions {
  signal?: AbortSignal;
  /** For the whole call, over all coordinators. Default: none. */
  timeoutMs?: number;
}

export interface ChatOptions {
  messages: readonly Message[];
  tools?: readonly Tool[];
  toolChoice?: "auto" | "none" | "required" | { type?: "function"; function: { name: string } };
  parallelToolCalls?: boolean;
  chatTemplateKwargs?: object;
  reasoningEffort?: string;
  /** In tokens; -1 is no limit. */
  reasoningBudget?: number;
  /** The last message is the assistant's, and the answer goes on from its text. */
  continueFinalMessage?: boolean;
  addGenerationPrompt?: boolean;
  /** The names of the tools that may be called, if not all. */
  allowedTools?: readonly string[];
}

/** Asks a code model for the text between `prefix` and `suffix`. */
export interface Infill {
  prefix: string;
  suffix?: string;
  /** The start of the answer, which is already written. */
  middle?: string;
  /** Other files of the project. */
  files?: readonly { name: string; text: string }[];
}

/** Raw text, in which control markers become control tokens; token ids, perhaps with texts among them; an infill. */
export type Prompt = string | readonly (number | string)[] | Infill;

type Input<P> = { prompt: P; messages?: undefined } | (ChatOptions & { prompt?: undefined });

export interface AnswerOptions {
  /** May be left out when the cluster serves one model. */
  model?: string;
  maxTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  seed?: number | bigint;
  presencePenalty?: number;
  frequencyPenalty?: number;
  repeatPenalty?: number;
  logitBias?: Readonly<Record<number, number>>;
  ignoreEos?: boolean;
  /** As `logitBias`, for each token of a text. */
  textBias?: Readonly<Record<string, number>>;
  minTokens?: number;
  stopTokenIds?: readonly number[];
  repeatLastN?: number;
  typicalP?: number;
  topNSigma?: number;
  minKeep?: number;
  xtcProbability?: number;
  xtcThreshold?: number;
  dynatempRange?: number;
  dynatempExponent?: number;
  dryMultiplier?: number;
  dryBase?: number;
  dryAllowedLength?: number;
  dryPenaltyLastN?: number;
  drySequenceBreakers?: readonly string[];
  mirostat?: 0 | 1 | 2;
  mirostatTau?: number;
  mirostatEta?: number;
  samplers?: readonly string[];
  postSamplingProbs?: boolean;
  nIndent?: number;
  tMaxPredictMs?: number;
  stop?: string | readonly string[];
  /** How many alternatives to report with each token. */
  logprobs?: number;
  /** The same for each token of the prompt. */
  promptLogprobs?: number;
  /** Lower goes sooner. Default: 0. */
  priority?: number;
  n?: number;
  jsonSchema?: string | object;
  /** False loosens what cannot be enforced of `jsonSchema`, where the default refuses it. */
  strict?: boolean;
  grammar?: string;
  regex?: string;
  cacheSalt?: string;
  /** For diagnosis: the ids of the workers to use, in place of the planner's choice. */
  decodeWorker?: string;
  prefillWorker?: string;
  /** A rotating window of this many tokens, whose first `keep` always stay. */
  window?: number;
  keep?: number;
  onProgress?: (progress: Progress) => void;
}

export type GenerateOptions = Input<Prompt | readonly Prompt[]> & AnswerOptions & CallOptions;

export type TokenizeOptions = Input<string> &
  CallOptions & {
    model?: string;
    /** For a prompt, and both true by default: add the BOS token if the model wants one; read control markers. */
    addSpecial?: boolean;
    parseSpecial?: boolean;
  };

export type ModelOptions = CallOptions & { model?: string };
export type DetokenizeOptions = ModelOptions;
export type TemplateOptions = ChatOptions & ModelOptions;

export interface RerankOptions extends ModelOptions {
  /** Lower goes sooner. Default: 0. */
  priority?: number;
}

export interface EmbedOptions extends RerankOptions {
  /** How many leading values of each vector to keep. */
  dimensions?: number;
  /** The p of the norm that becomes 1. Default: 2. With -1 the vectors are left unscaled. */
  normalize?: number;
}
