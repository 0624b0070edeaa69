// Turns the SDK's options into request messages.

import { create, fromJson, type JsonValue } from "@bufbuild/protobuf";

import { chat, CHAT_OPTIONS } from "./chat.js";
import { blaming, copy, given, invalid, jsonText, object, text, type Fields } from "./fields.js";
import * as pb from "./gen/kvrelay/v1/inference_pb.js";

export const CALL_OPTIONS = ["signal", "timeoutMs"];
const INPUT = ["prompt", ...CHAT_OPTIONS, ...CALL_OPTIONS];
const GENERATE = ["model", "maxTokens", "stop", "logprobs", "n", "cacheSalt", "decodeWorker", "prefillWorker"];
const TOKENIZE = ["model", "addSpecial", "parseSpecial"];
const SAMPLING = pb.SamplingSchema.fields.map((field) => field.localName);
const CONSTRAINTS = ["jsonSchema", "grammar", "regex"] as const;

function rawPrompt(value: unknown): pb.Prompt {
  if (typeof value === "string") return create(pb.PromptSchema, { kind: { case: "text", value } });
  if (!Array.isArray(value) || !value.every((id) => typeof id === "number")) {
    throw new TypeError("it must be text or an array of token ids; pass a chat as messages");
  }
  return fromJson(pb.PromptSchema, { tokens: { ids: value as JsonValue } });
}

function prompts(options: Fields): pb.Prompt[] {
  const { prompt, messages } = options;
  if ((prompt === undefined) === (messages === undefined)) throw invalid("prompt", "give either a prompt or messages");
  if (prompt === undefined) return [create(pb.PromptSchema, { kind: { case: "chat", value: chat(options) } })];
  const misplaced = CHAT_OPTIONS.find((name) => name in options);
  if (misplaced) throw invalid(misplaced, `${misplaced} needs messages, not a prompt`);
  const several = Array.isArray(prompt) && prompt.length > 0 && typeof prompt[0] !== "number";
  return blaming("prompt", () => (several ? prompt : [prompt]).map(rawPrompt));
}

function constraint(options: Fields): pb.Constraint | undefined {
  const [name, second] = CONSTRAINTS.filter((name) => name in options);
  if (second) throw invalid(second, `give only one of ${name} and ${second}`);
  if (!name) return undefined;
  const value = blaming(name, () => (name === "jsonSchema" ? jsonText : text)(options[name], "it"));
  return create(pb.ConstraintSchema, { kind: { case: name, value } });
}

function window(options: Fields): pb.Window | undefined {
  if (!("window" in options || "keep" in options)) return undefined;
  const result = blaming("window", () => fromJson(pb.WindowSchema, { size: (options.window ?? null) as JsonValue }));
  copy(pb.WindowSchema, result, options, ["keep"]);
  return result;
}

export function generate(all: unknown): pb.GenerateRequest {
  const options = given(all, [...INPUT, ...GENERATE, ...SAMPLING, ...CONSTRAINTS, "window", "keep", "onProgress"]);
  if (typeof options.stop === "string") options.stop = [options.stop];
  if (typeof options.seed === "bigint") options.seed = String(options.seed);
  blaming("logitBias", () => object(options.logitBias ?? {}, "it"));
  const sampling = create(pb.SamplingSchema);
  copy(pb.SamplingSchema, sampling, options, SAMPLING);
  const request = create(pb.GenerateRequestSchema, {
    prompts: prompts(options),
    sampling,
    constraint: constraint(options),
    window: window(options),
    progress: "onProgress" in options,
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

export function detokenize(tokens: unknown, all: unknown): pb.DetokenizeRequest {
  const request = create(pb.DetokenizeRequestSchema);
  copy(pb.DetokenizeRequestSchema, request, { ...given(all, ["model", ...CALL_OPTIONS]), tokens }, ["model", "tokens"]);
  return request;
}
