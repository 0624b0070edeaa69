// A client's connections, and one gRPC call on one of them.

import { fromBinary, toBinary, type DescMessage, type MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import { UnavailableError } from "./errors.js";
import { duration, given } from "./fields.js";
import type { ClientOptions } from "./options.js";
import { transport } from "./transport.js";

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": -1,
  "grpc.enable_http_proxy": 0,
  "grpc.use_local_subchannel_pool": 1,
  // Pings notice a coordinator that froze, while a long prefill keeps a healthy stream silent.
  "grpc.keepalive_time_ms": 2000,
  "grpc.keepalive_timeout_ms": 8000,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 500,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  "grpc.service_config_disable_resolution": 1,
};
// grpc-js would wait for ever on a host that drops packets, or that accepts a connection and then says nothing.
const DIAL_MS = 4000;
// Far above this, gRPC's header cannot hold the deadline, and grpc-js throws where no caller can catch it.
const MAX_TIMEOUT_MS = 1e12;

export interface Method<Input extends DescMessage, Output extends DescMessage> {
  parent: { typeName: string };
  name: string;
  input: Input;
  output: Output;
}

/** How gRPC ended a call. */
export class CallFailure extends Error {
  constructor(readonly status: grpc.StatusObject) {
    super(status.details);
  }
}

export class Coordinators {
  readonly addresses: string[];
  readonly connectMs: number;
  readonly resumeMs: number;
  /** The one that answered last. */
  preferred = 0;
  readonly #clients: grpc.Client[];
  readonly #usesTls: boolean;
  readonly #metadata = new grpc.Metadata();
  readonly #running = new Set<AbortController>();
  #closed = false;

  constructor(address: string | readonly string[], options: ClientOptions) {
    given(options, ["apiKey", "tls", "connectTimeoutMs", "resumeTimeoutMs"]);
    const parts: unknown = typeof address === "string" ? address.split(",") : address;
    this.addresses = Array.isArray(parts) ? parts.map((part) => String(part).trim()).filter(Boolean) : [];
    if (!this.addresses.length || !this.addresses.every((part) => /^(\[.+\]|[^:/]+):\d+$/.test(part))) {
      throw new TypeError("give one or more addresses as host:port (an IPv6 host goes in brackets)");
    }
    this.connectMs = duration(options.connectTimeoutMs ?? 1000, "connectTimeoutMs");
    this.resumeMs = duration(options.resumeTimeoutMs ?? 15_000, "resumeTimeoutMs");
    // A key read from a file ends in a line break. gRPC's own complaint about any other character would quote the key.
    const apiKey = options.apiKey?.trim();
    if (apiKey && /[^ -~]/.test(apiKey)) throw new TypeError("apiKey must be printable ASCII");
    if (apiKey) this.#metadata.set("authorization", `Bearer ${apiKey}`);
    const tls = options.tls === true ? {} : options.tls || undefined;
    this.#usesTls = tls !== undefined;
    this.#clients = this.addresses.map((to) => {
      const { credentials, channelOptions } = transport(tls, to);
      return new grpc.Client(`dns:${to}`, credentials, { ...CHANNEL_OPTIONS, ...channelOptions });
    });
  }

  unavailable(details: string): UnavailableError {
    const cause = details.replace(/\.? Resolution note: $/, "");
    // A server that wants TLS, or a certificate, just hangs up.
    const hungUp = /Failed to connect \(|ECONNRESET|EPIPE|Socket closed|Connection closed before/.test(cause);
    const hint = hungUp ? ` (does it need ${this.#usesTls ? "a client certificate" : "TLS"}?)` : "";
    return new UnavailableError(`no coordinator answers at ${this.addresses.join(", ")}: ${cause}${hint}`);
  }

  /** Aborts `call` when the client closes, until the function returned is called. */
  track(call: AbortController): () => void {
    this.#running.add(call);
    if (this.#closed) call.abort(new Error("the client is closed"));
    return () => this.#running.delete(call);
  }

  close(): void {
    this.#closed = true;
    for (const call of this.#running) call.abort(new Error("the client was closed"));
    for (const client of this.#clients) client.close();
  }

  /** The responses of one call. On the wire, a unary method is a stream of one. Throws CallFailure. */
  async *call<Input extends DescMessage, Output extends DescMessage>(
    index: number,
    method: Method<Input, Output>,
    request: MessageShape<Input>,
    signal: AbortSignal,
    timeoutMs: number,
  ): AsyncGenerator<MessageShape<Output>, void> {
    const client = this.#clients[index]!;
    const call = client.makeServerStreamRequest(
      `/${method.parent.typeName}/${method.name}`,
      (message: MessageShape<Input>) => Buffer.from(toBinary(method.input, message)),
      (bytes) => fromBinary(method.output, bytes),
      request,
      this.#metadata.clone(),
      { deadline: timeoutMs < MAX_TIMEOUT_MS ? Date.now() + timeoutMs : Infinity },
    );
    const cancel = () => call.cancel();
    let silent = false;
    const dial = setTimeout(() => {
      silent = client.getChannel().getConnectivityState(false) === grpc.connectivityState.CONNECTING;
      if (silent) cancel();
    }, DIAL_MS);
    call.once("metadata", () => clearTimeout(dial)).once("status", () => clearTimeout(dial));
    call.on("error", () => {}); // cancelling emits one, after the reader has left
    signal.addEventListener("abort", cancel);
    try {
      yield* call;
    } catch (error) {
      const { code, details, metadata } = error as grpc.ServiceError;
      throw new CallFailure({ code, metadata, details: silent ? `no connection after ${DIAL_MS} ms` : details });
    } finally {
      clearTimeout(dial);
      signal.removeEventListener("abort", cancel);
      cancel();
    }
  }
}
