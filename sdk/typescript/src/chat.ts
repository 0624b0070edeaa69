// Turns OpenAI-shaped messages and tools into a Chat message.

import { create } from "@bufbuild/protobuf";

import { blaming, copy, jsonText, list, object, text, type Fields } from "./fields.js";
import * as pb from "./gen/kvrelay/v1/inference_pb.js";

const COPIED = [
  "parallelToolCalls",
  "reasoningEffort",
  "reasoningBudget",
  "continueFinalMessage",
  "addGenerationPrompt",
  "allowedTools",
];
export const CHAT_OPTIONS = ["messages", "tools", "toolChoice", "chatTemplateKwargs", ...COPIED];

const TOOL_CHOICES = new Map([
  ["auto", pb.ToolChoice.AUTO],
  ["none", pb.ToolChoice.NONE],
  ["required", pb.ToolChoice.REQUIRED],
]);

function partKind(value: unknown): pb.ContentPart["kind"] {
  const part = object(value, "each part of content");
  const type = text(part.type, "type");
  switch (type) {
    case "text":
    case "refusal":
      return { case: "text", value: text(part[type], type) };
    case "image_url": {
      const url = typeof part.image_url === "string" ? part.image_url : object(part.image_url, type).url;
      return { case: "imageUrl", value: text(url, "url") };
    }
    case "tool_reference":
      return { case: "toolReference", value: text(part.name, "name") };
    case "image":
      if (!(part.image instanceof Uint8Array)) throw new TypeError("image must be a file's bytes");
      return { case: "image", value: part.image };
    default:
      throw new TypeError(`content of type "${type.slice(0, 40)}" is not supported`);
  }
}

function content(value: unknown) {
  if (typeof value === "string") return { content: value };
  const kinds = list(value, "content that is not a string").map(partKind);
  if (kinds.every((kind) => kind.case === "text")) return { content: kinds.map((kind) => kind.value).join("\n") };
  return { parts: kinds.map((kind) => ({ kind })) };
}

function toolCall(value: unknown) {
  const call = object(value, "each of tool_calls");
  const called = object(call.function, "function");
  return {
    id: text(call.id ?? "", "id"),
    name: text(called.name, "name"),
    arguments: jsonText(called.arguments, "arguments"),
  };
}

function message(value: unknown): pb.ChatMessage {
  const fields = object(value, "a message");
  const role = text(fields.role, "role");
  // Each of these would else be dropped in silence, and the model would answer another question.
  for (const name of ["function_call", "audio", "toolCalls", "toolCallId", "reasoningContent"]) {
    if (fields[name]) throw new TypeError(`${name} is not supported: messages have OpenAI's field names`);
  }
  if (fields.content === undefined && ["system", "developer", "user"].includes(role)) {
    throw new TypeError("content is missing");
  }
  return create(pb.ChatMessageSchema, {
    role,
    ...content(fields.content),
    reasoningContent: text(fields.reasoning_content || fields.reasoning || "", "reasoning_content"),
    toolCalls: list(fields.tool_calls, "tool_calls").map(toolCall),
    toolCallId: text(fields.tool_call_id ?? "", "tool_call_id"),
    name: text(fields.name ?? "", "name"),
  });
}

function tool(value: unknown): pb.Tool {
  const fields = object(value, "a tool");
  const type = text(fields.type ?? "function", "type");
  if (type !== "function") throw new TypeError(`tools of type "${type.slice(0, 40)}" are not supported`);
  const declared = object(fields.function ?? fields, "function");
  return create(pb.ToolSchema, {
    name: text(declared.name, "name"),
    description: text(declared.description ?? "", "description"),
    parametersJson: jsonText(declared.parameters, "parameters"),
    strict: Boolean(declared.strict),
    deferred: Boolean(declared.defer_loading),
  });
}

function toolChoice(value: unknown) {
  if (typeof value === "string") {
    if (!TOOL_CHOICES.has(value)) throw new TypeError("it must be auto, none or required, or name a function");
    return { toolChoice: TOOL_CHOICES.get(value) };
  }
  const toolName = text(object(object(value, "it").function, "function").name || undefined, "name");
  return { toolChoice: pb.ToolChoice.REQUIRED, toolName };
}

export function chat(options: Fields): pb.Chat {
  const each = <T>(name: string, convert: (value: unknown) => T) =>
    blaming(name, () => list(options[name], "it")).map((value, index) =>
      blaming(`${name}[${index}]`, () => convert(value)),
    );
  const result = create(pb.ChatSchema, {
    messages: each("messages", message),
    tools: each("tools", tool),
    ...blaming("toolChoice", () => toolChoice(options.toolChoice ?? "auto")),
    templateKwargsJson: blaming("chatTemplateKwargs", () => jsonText(options.chatTemplateKwargs, "it")),
  });
  copy(pb.ChatSchema, result, options, COPIED);
  return result;
}
