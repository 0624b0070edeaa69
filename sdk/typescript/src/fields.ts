// Checks on values that a caller passes in. JavaScript callers have no compiler, so a mistake is named here.

import { randomUUID } from "node:crypto";

import { mergeFromJson, type DescMessage, type JsonValue, type MessageShape } from "@bufbuild/protobuf";

import { InvalidRequestError } from "./errors.js";

export type Fields = Record<string, unknown>;

/** Whatever `build` throws is the caller's mistake, and gets the name of its option. */
export function blaming<T>(option: string, build: () => T): T {
  try {
    return build();
  } catch (error) {
    const cause = (error as Error).message.replace(/^cannot decode .*? from JSON: /, "");
    throw invalid(option, `${option} is not valid: ${cause}`);
  }
}

export function invalid(option: string, message: string): InvalidRequestError {
  return new InvalidRequestError(message, { field: option.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`) });
}

export function object(value: unknown, name: string): Fields {
  // A Map would pass for an object with no entries.
  if (typeof value !== "object" || value === null || Symbol.iterator in value) {
    throw new TypeError(`${name} must be a plain object`);
  }
  return value as Fields;
}

export function list(value: unknown, name: string): unknown[] {
  if (value != null && !Array.isArray(value)) throw new TypeError(`${name} must be an array`);
  return value ?? [];
}

export function text(value: unknown, name: string): string {
  if (typeof value !== "string") throw new TypeError(`${name} ${value == null ? "is missing" : "must be a string"}`);
  return value;
}

/** An object as JSON, in which a bigint keeps all its digits. A string is taken to be JSON already. */
export function jsonText(value: unknown, name: string): string {
  if (value == null) return "";
  if (typeof value === "string") return value;
  // JSON.stringify cannot write a bigint, so it goes through as a marked string.
  const mark = randomUUID();
  const marked = JSON.stringify(object(value, name), (_, item) => (typeof item === "bigint" ? mark + item : item));
  return marked.replace(new RegExp(`"${mark}(-?\\d+)"`, "g"), "$1");
}

/** The options that have a value, since null and undefined are the same as leaving one out. */
export function given(options: unknown, known: readonly string[]): Fields {
  const entries = Object.entries(object(options, "options"));
  for (const [name] of entries) {
    if (known.includes(name)) continue;
    const meant = known.find((other) => other.toLowerCase() === name.replaceAll("_", "").toLowerCase());
    throw new TypeError(`unknown option "${name}"${meant ? `: did you mean "${meant}"?` : ""}`);
  }
  return Object.fromEntries(entries.filter(([, value]) => value != null));
}

/** Sets the message's fields from the options of the same names. protobuf's JSON reader checks types and ranges. */
export function copy<Schema extends DescMessage>(
  schema: Schema,
  message: MessageShape<Schema>,
  options: Fields,
  names: readonly string[],
): void {
  for (const name of names) {
    if (name in options) blaming(name, () => mergeFromJson(schema, message, { [name]: options[name] as JsonValue }));
  }
}

export function duration(value: unknown, name: string): number {
  if (typeof value !== "number" || !(value >= 0)) throw new TypeError(`${name} must be a number, 0 or more`);
  return value;
}
