// Messages and tools, in the shapes that OpenAI's API gives them.

export type ContentPart =
  | { type: "text"; text: string }
  | { type: "refusal"; refusal: string }
  /** A data URL, or an http(s) URL on a host that the coordinator allows. */
  | { type: "image_url"; image_url: string | { url: string; detail?: string } }
  /** The bytes of a PNG, JPEG, WebP, GIF or BMP file. */
  | { type: "image"; image: Uint8Array }
  /** Shows the model a tool that has `defer_loading`. */
  | { type: "tool_reference"; name: string };

export interface MessageToolCall {
  id?: string;
  type?: "function";
  function: { name: string; arguments?: string | object };
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | readonly ContentPart[] | null;
  reasoning_content?: string | null;
  tool_calls?: readonly MessageToolCall[] | null;
  tool_call_id?: string;
  name?: string;
}

export interface Tool {
  type?: "function";
  function: {
    name: string;
    description?: string;
    parameters?: object;
    strict?: boolean | null;
    defer_loading?: boolean;
  };
}
