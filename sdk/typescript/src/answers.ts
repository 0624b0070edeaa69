// What the SDK returns: the proto's messages as plain objects. Comments in inference.proto define each field.

import type * as pb from "./gen/kvrelay/v1/inference_pb.js";
import { FinishReason as Reason } from "./gen/kvrelay/v1/inference_pb.js";
import type { Message } from "./messages.js";

/** A message without protobuf's own properties, and with numbers for 64-bit counts, which JSON can then print. */
export type Plain<T> = T extends bigint
  ? number
  : T extends Uint8Array
    ? T
    : T extends (infer Item)[]
      ? Plain<Item>[]
      : T extends object
        ? { [Name in keyof T as Exclude<Name, "$typeName" | "$unknown">]: Plain<T[Name]> }
        : T;

export type FinishReason = "stop" | "length" | "tool_calls";
/** `seed` is a bigint only if you gave one that a number cannot hold. */
export type Started = Omit<Plain<pb.Started>, "seed"> & { seed: number | bigint };
export type Delta = Omit<Plain<pb.Delta>, "finishReason"> & { finishReason?: FinishReason };
export type Progress = Plain<pb.Progress>;
export type Trace = Plain<pb.Trace>;
export type ToolCall = Plain<pb.ToolCall>;
export type TokenLogprobs = Plain<pb.TokenLogprobs>;
export type Model = Plain<pb.Model>;
export type Status = Plain<pb.GetStatusResponse>;
export type WorkerStatus = Plain<pb.WorkerStatus>;
export type ModelDescription = Plain<pb.DescribeModelResponse>;

/** The vectors of some inputs. */
export interface Embeddings {
  model: string;
  /** One for each input. From a model without pooling, it is the vectors of all the input's tokens, end to end. */
  vectors: number[][];
  dimensions: number;
  nTokens: number;
}

/** How well each of some documents answers a query. */
export interface Ranking extends Plain<pb.RerankResponse> {
  /** The documents' indexes, the most relevant first. */
  order: number[];
}

/** The deltas of one choice, joined. */
export interface Choice {
  index: number;
  tokens: number[];
  text: string;
  reasoning: string;
  toolCalls: ToolCall[];
  logprobs: TokenLogprobs[];
  promptLogprobs: TokenLogprobs[];
  /** How many of `tokens` belong to the reasoning. */
  reasoningTokens: number;
  finishReason: FinishReason;
  /** The stop string that ended the answer, or "". */
  stopSequence: string;
  trace: Trace;
  /** The answer as a chat message, to send back in the next turn. */
  message: Message;
}

/** A finished request, with the fields of its first choice. */
export interface Completion extends Omit<Choice, "index"> {
  started: Started;
  choices: Choice[];
}

function simplify(value: unknown): unknown {
  if (typeof value === "bigint") return Number.isSafeInteger(Number(value)) ? Number(value) : value;
  if (typeof value !== "object" || value === null || value instanceof Uint8Array) return value;
  if (Array.isArray(value)) return value.map(simplify);
  const fields = Object.entries(value).filter(([name]) => name !== "$typeName" && name !== "$unknown");
  return Object.fromEntries(fields.map(([name, field]) => [name, simplify(field)]));
}

export function plain<T>(message: T): Plain<T> {
  return simplify(message) as Plain<T>;
}

const FINISH_REASONS: Partial<Record<Reason, FinishReason>> = {
  [Reason.LENGTH]: "length",
  [Reason.TOOL_CALLS]: "tool_calls",
};

export function toDelta(message: pb.Delta): Delta {
  const { finishReason, ...rest } = plain(message);
  return finishReason ? { ...rest, finishReason: FINISH_REASONS[finishReason] ?? "stop" } : rest;
}

export function toEmbeddings({ model, embeddings, dimensions }: pb.EmbedResponse): Embeddings {
  const nTokens = embeddings.reduce((sum, embedding) => sum + embedding.nTokens, 0);
  return { model, vectors: embeddings.map((embedding) => embedding.values), dimensions, nTokens };
}

export function toRanking(message: pb.RerankResponse): Ranking {
  const { scores } = message;
  return { ...plain(message), order: [...scores.keys()].sort((one, other) => scores[other]! - scores[one]!) };
}

/** `deltas` are all of one choice, its last included. */
export function toChoice(deltas: Delta[], index: number): Choice {
  const toolCalls: ToolCall[] = [];
  for (const part of deltas.flatMap((delta) => delta.toolCalls)) {
    (toolCalls[part.index] ??= { id: part.id, name: part.name, arguments: "" }).arguments += part.arguments;
  }
  const text = deltas.map((delta) => delta.text).join("");
  const reasoning = deltas.map((delta) => delta.reasoning).join("");
  const message: Message = { role: "assistant", content: text };
  if (reasoning) message.reasoning_content = reasoning;
  if (toolCalls.length) {
    message.tool_calls = toolCalls.map(({ id, ...called }) => ({ id, type: "function", function: called }));
  }
  const reasoningTokens = deltas.reduce((sum, delta) => sum + delta.reasoningTokens, 0);
  const { finishReason, stopSequence, trace } = deltas.at(-1) as Required<Delta>;
  const tokens = deltas.flatMap((delta) => delta.tokens);
  const logprobs = deltas.flatMap((delta) => delta.logprobs);
  return {
    index,
    tokens,
    text,
    reasoning,
    toolCalls,
    logprobs,
    promptLogprobs: deltas.flatMap((delta) => delta.promptLogprobs),
    reasoningTokens,
    finishReason,
    stopSequence,
    trace: trace!,
    message,
  };
}
