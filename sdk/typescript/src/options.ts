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
}

/** Raw text, in which control markers become control tokens, or token ids. */
export type Prompt = string | readonly number[];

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
  stop?: string | readonly string[];
  /** How many alternatives to report with each token. */
  logprobs?: number;
  n?: number;
  jsonSchema?: string | object;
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

export type DetokenizeOptions = CallOptions & { model?: string };
