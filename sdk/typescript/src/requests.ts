// Turns the SDK's options into request messages.

import { create, fromJson, type DescMessage, type JsonValue } from "@bufbuild/protobuf";

import { chat, CHAT_OPTIONS } from "./chat.js";
import { blaming, copy, given, invalid, jsonText, object, text, type Fields } from "./fields.js";
import * as pb from "./gen/kvrelay/v1/inference_pb.js";

export const CALL_OPTIONS = ["signal", "timeoutMs"];
const INPUT = ["prompt", ...CHAT_OPTIONS, ...CALL_OPTIONS];
const GENERATE = [
  "model",
  "maxTokens",
  "stop",
  "logprobs",
  "n",
  "cacheSalt",
  "decodeWorker",
  "prefillWorker",
  "priority",
  "promptLogprobs",
  "nIndent",
  "tMaxPredictMs",
];
const TOKENIZE = ["model", "addSpecial", "parseSpecial"];
const SAMPLING = pb.SamplingSchema.fields.map((field) => field.localName);
const CONSTRAINTS = ["jsonSchema", "grammar", "regex"] as const;

const tokenIds = (ids: unknown[]) => fromJson(pb.TokenIdsSchema, { ids: ids as JsonValue });

function mixed(items: (number | string)[]): pb.MixedPrompt {
  const runs: (number[] | string)[] = [];
  for (const item of items) {
    const last = runs.at(-1);
    if (typeof item === "number" && Array.isArray(last)) last.push(item);
    else runs.push(typeof item === "number" ? [item] : item);
  }
  return fromJson(pb.MixedPromptSchema, {
    pieces: runs.map((run): JsonValue => (typeof run === "string" ? { text: run } : { tokens: { ids: run } })),
  });
}

function promptKind(value: unknown): pb.Prompt["kind"] {
  if (typeof value === "string") return { case: "text", value };
  if (typeof value === "object" && value !== null && "prefix" in value) {
    return { case: "infill", value: fromJson(pb.InfillSchema, JSON.parse(JSON.stringify(value))) };
  }
  if (!Array.isArray(value) || !value.every((item) => typeof item === "number" || typeof item === "string")) {
    throw new TypeError("it must be text or an array of token ids; pass a chat as messages");
  }
  const hasText = value.some((item) => typeof item === "string");
  return hasText ? { case: "mixed", value: mixed(value) } : { case: "tokens", value: tokenIds(value) };
}

/** One prompt or several. An array that has a bare token id is one prompt. */
function rawPrompts(value: unknown): pb.Prompt[] {
  const several = Array.isArray(value) && value.length > 0 && !value.some((item) => typeof item === "number");
  return (several ? value : [value]).map((item) => create(pb.PromptSchema, { kind: promptKind(item) }));
}

function prompts(options: Fields): pb.Prompt[] {
  const { prompt, messages } = options;
  if ((prompt === undefined) === (messages === undefined)) throw invalid("prompt", "give either a prompt or messages");
  if (prompt === undefined) return [create(pb.PromptSchema, { kind: { case: "chat", value: chat(options) } })];
  const misplaced = CHAT_OPTIONS.find((name) => name in options);
  if (misplaced) throw invalid(misplaced, `${misplaced} needs messages, not a prompt`);
  return blaming("prompt", () => rawPrompts(prompt));
}

function constraint(options: Fields): pb.Constraint | undefined {
  const [name, second] = CONSTRAINTS.filter((name) => name in options);
  if (second) throw invalid(second, `give only one of ${name} and ${second}`);
  if (!name) return undefined;
  const value = blaming(name, () => (name === "jsonSchema" ? jsonText : text)(options[name], "it"));
  const result = create(pb.ConstraintSchema, { kind: { case: name, value } });
  copy(pb.ConstraintSchema, result, options, ["strict"]);
  return result;
}

function window(options: Fields): pb.Window | undefined {
  if (!("window" in options || "keep" in options)) return undefined;
  const result = blaming("window", () => fromJson(pb.WindowSchema, { size: (options.window ?? null) as JsonValue }));
  copy(pb.WindowSchema, result, options, ["keep"]);
  return result;
}

export function generate(all: unknown): pb.GenerateRequest {
  const options = given(all, [
    ...INPUT,
    ...GENERATE,
    ...SAMPLING,
    ...CONSTRAINTS,
    "strict",
    "window",
    "keep",
    "onProgress",
  ]);
  if (typeof options.stop === "string") options.stop = [options.stop];
  if (typeof options.seed === "bigint") options.seed = String(options.seed);
  blaming("logitBias", () => object(options.logitBias ?? {}, "it"));
  const sampling = create(pb.SamplingSchema);
  copy(pb.SamplingSchema, sampling, options, SAMPLING);
  // An empty list would mean the default ones.
  if ("drySequenceBreakers" in options && !sampling.drySequenceBreakers.length) sampling.drySequenceBreakers = [""];
  const request = create(pb.GenerateRequestSchema, {
    prompts: prompts(options),
    sampling,
    constraint: constraint(options),
    window: window(options),
    progress: "onProgress" in options,
    rebind: true,
  });
  copy(pb.GenerateRequestSchema, request, options, GENERATE);
  return request;
}

export function tokenize(all: unknown): pb.TokenizeRequest {
  const options = given(all, [...INPUT, ...TOKENIZE]);
  if ("prompt" in options) blaming("prompt", () => text(options.prompt, "it"));
  const request = create(pb.TokenizeRequestSchema, { prompt: prompts(options)[0] });
  copy(pb.TokenizeRequestSchema, request, options, TOKENIZE);
  return request;
}

export function applyTemplate(all: unknown): pb.TokenizeRequest {
  return { ...tokenize(given(all, ["model", ...CHAT_OPTIONS, ...CALL_OPTIONS])), withText: true };
}

/** A request whose fields are the `known` options, and the method's own arguments. */
function simple<Schema extends DescMessage>(schema: Schema, all: unknown, known: string[], own: Fields = {}) {
  const request = create(schema);
  copy(schema, request, { ...given(all, [...known, ...CALL_OPTIONS]), ...own }, [...known, ...Object.keys(own)]);
  return request;
}

export function detokenize(tokens: unknown, all: unknown): pb.DetokenizeRequest {
  return simple(pb.DetokenizeRequestSchema, all, ["model"], { tokens });
}

export function embed(inputs: unknown, all: unknown): pb.EmbedRequest {
  const request = simple(pb.EmbedRequestSchema, all, ["model", "dimensions", "normalize", "priority"]);
  return { ...request, inputs: blaming("inputs", () => rawPrompts(inputs)) };
}

export function rerank(query: unknown, documents: unknown, all: unknown): pb.RerankRequest {
  return simple(pb.RerankRequestSchema, all, ["model", "priority"], { query, documents });
}

export function describeModel(all: unknown): pb.DescribeModelRequest {
  return simple(pb.DescribeModelRequestSchema, all, ["model"]);
}
