// The errors of the Python SDK, with the same names and codes, and how a failed call becomes one.

import { fromBinary } from "@bufbuild/protobuf";
import { status, type StatusObject } from "@grpc/grpc-js";

import { ErrorSchema } from "./gen/kvrelay/v1/inference_pb.js";

const DETAIL_KEY = "kvrelay-error-bin";

/** The base of all errors. */
export class KvrelayError extends Error {
  static readonly code: string = "internal";
  /** Such as "invalid_request". */
  readonly code: string;
  /** The part of the request at fault as the API spells it, such as "max_tokens", or "". */
  readonly field: string;

  constructor(message: string, options: { field?: string; code?: string; cause?: unknown } = {}) {
    super(message, options);
    this.name = new.target.name;
    this.code = options.code ?? new.target.code;
    this.field = options.field ?? "";
  }
}

/** The request is wrong, and would fail again. */
export class InvalidRequestError extends KvrelayError {
  static override readonly code: string = "invalid_request";
}

/** The prompt leaves no room for an answer. */
export class ContextLengthError extends InvalidRequestError {
  static override readonly code = "context_length_exceeded";
  /** How many tokens were needed, or a lower bound, and how many fit. Zero is unknown. */
  promptTokens = 0;
  contextTokens = 0;
}

/** The request has more bytes than a server accepts. */
export class RequestTooLargeError extends InvalidRequestError {
  static override readonly code = "request_too_large";
}

/** A state file is intact, but no worker of this cluster can use it. */
export class IncompatibleStateError extends InvalidRequestError {
  static override readonly code = "incompatible_state";
}

/** The API key is missing or wrong. */
export class AuthenticationError extends KvrelayError {
  static override readonly code = "invalid_api_key";
}

/** An operator's call was made without the cluster's credential. */
export class PermissionDeniedError extends KvrelayError {
  static override readonly code = "permission_denied";
}

/** No worker serves the model named. */
export class ModelNotFoundError extends KvrelayError {
  static override readonly code = "model_not_found";
}

/** The coordinator's queue is full. Try again shortly. */
export class OverloadedError extends KvrelayError {
  static override readonly code: string = "overloaded";
}

/** The API key is at one of its limits. */
export class RateLimitError extends OverloadedError {
  static override readonly code = "rate_limit_exceeded";
  /** How long to wait. Zero for a request that is too large for the key at any time. */
  retryAfterMs = 0;
}

/** No coordinator answers, or no worker could take the request in time. */
export class UnavailableError extends KvrelayError {
  static override readonly code: string = "unavailable";
}

/** A worker gave up saving or loading state, through no fault of the request. */
export class TransferInterruptedError extends UnavailableError {
  static override readonly code = "transfer_interrupted";
}

/** A host could not load the model. It is not tried again until its files change, or an operator asks. */
export class ModelLoadError extends UnavailableError {
  static override readonly code = "model_load_failed";
}

/** Attempt after attempt failed. The request itself may be the cause, so think before sending it again. */
export class AttemptsExhaustedError extends KvrelayError {
  static override readonly code = "attempts_exhausted";
}

/** The caller's time limit passed. */
export class DeadlineExceededError extends KvrelayError {
  static override readonly code = "deadline_exceeded";
}

/** The call was cancelled. After an abort, `cause` is the signal's reason. */
export class CancelledError extends KvrelayError {
  static override readonly code = "cancelled";
}

const BY_STATUS = new Map<status, typeof KvrelayError>([
  [status.INVALID_ARGUMENT, InvalidRequestError],
  [status.UNAUTHENTICATED, AuthenticationError],
  [status.PERMISSION_DENIED, PermissionDeniedError],
  [status.NOT_FOUND, ModelNotFoundError],
  [status.RESOURCE_EXHAUSTED, OverloadedError],
  [status.UNAVAILABLE, UnavailableError],
  [status.ABORTED, AttemptsExhaustedError],
  [status.DEADLINE_EXCEEDED, DeadlineExceededError],
  [status.CANCELLED, CancelledError],
]);
const SPECIFIC = [
  ContextLengthError,
  IncompatibleStateError,
  ModelLoadError,
  RateLimitError,
  RequestTooLargeError,
  TransferInterruptedError,
];
const BY_CODE = new Map([...BY_STATUS.values(), ...SPECIFIC].map((kind) => [kind.code, kind]));

function detailOf(failure: StatusObject) {
  const [bytes] = failure.metadata.get(DETAIL_KEY);
  return bytes instanceof Uint8Array ? fromBinary(ErrorSchema, bytes) : undefined;
}

/** Whether the connection failed, as opposed to a server refusing the call. */
export function isTransportFailure(failure: StatusObject): boolean {
  // A server that is stopping cancels its calls, and a proxy may reset a stream.
  const reset = failure.code === status.INTERNAL && failure.details.includes("RST_STREAM");
  const broken = reset || failure.code === status.UNAVAILABLE || failure.code === status.CANCELLED;
  return broken && !detailOf(failure);
}

/** The typed error for a failed call, whether a kvrelay server or gRPC itself ended it. */
export function fromStatus(failure: StatusObject): KvrelayError {
  const general = BY_STATUS.get(failure.code) ?? KvrelayError;
  const detail = detailOf(failure);
  if (detail) {
    // A newer server's code is kept, in the class of its status.
    const { code, field, promptTokens, contextTokens } = detail;
    const error = new (BY_CODE.get(code) ?? general)(detail.message, { code, field });
    if (error instanceof RateLimitError) error.retryAfterMs = Math.ceil(1000 * detail.retryAfterS);
    return error instanceof ContextLengthError ? Object.assign(error, { promptTokens, contextTokens }) : error;
  }
  // gRPC reports an oversized message with the status that also means a full queue.
  if (failure.code === status.RESOURCE_EXHAUSTED && failure.details.includes("larger than max")) {
    return new RequestTooLargeError(failure.details);
  }
  return new general(failure.details || status[failure.code]);
}
