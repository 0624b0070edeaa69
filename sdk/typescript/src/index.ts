// The kvrelay SDK for Node.js.

export type {
  Choice,
  Completion,
  Delta,
  Embeddings,
  FinishReason,
  Model,
  ModelDescription,
  Progress,
  Ranking,
  Started,
  Status,
  TokenLogprobs,
  ToolCall,
  Trace,
  WorkerStatus,
} from "./answers.js";
export { Client } from "./client.js";
export {
  AttemptsExhaustedError,
  AuthenticationError,
  CancelledError,
  ContextLengthError,
  DeadlineExceededError,
  IncompatibleStateError,
  InvalidRequestError,
  KvrelayError,
  ModelLoadError,
  ModelNotFoundError,
  OverloadedError,
  PermissionDeniedError,
  RateLimitError,
  RequestTooLargeError,
  TransferInterruptedError,
  UnavailableError,
} from "./errors.js";
export type * from "./messages.js";
export type * from "./options.js";
export type { Stream } from "./stream.js";
