// Plain text or TLS for one address, and the name that its certificate must have.

import { isIP } from "node:net";
import { checkServerIdentity, createSecureContext } from "node:tls";

import * as grpc from "@grpc/grpc-js";

import { given } from "./fields.js";
import type { TlsOptions } from "./options.js";

interface Transport {
  credentials: grpc.ChannelCredentials;
  channelOptions?: grpc.ChannelOptions;
}

export function transport(tls: TlsOptions | undefined, address: string): Transport {
  if (!tls) return { credentials: grpc.credentials.createInsecure() };
  given(tls, ["ca", "cert", "key", "serverName"]);
  if (!tls.cert !== !tls.key) throw new TypeError("tls.cert and tls.key go together");
  const [ca, cert, key] = (["ca", "cert", "key"] as const).map((name) => {
    const pem = tls[name] == null ? undefined : Buffer.from(tls[name]);
    if (pem && !pem.includes("-----BEGIN")) {
      throw new TypeError(`tls.${name} must be PEM: a file's content, not its path`);
    }
    return pem;
  });
  const expected = tls.serverName || address.replace(/^\[|\]?:\d+$/g, "");
  return {
    credentials: grpc.credentials.createFromSecureContext(createSecureContext({ ca, cert, key }), {
      checkServerIdentity: (_, certificate) => checkServerIdentity(expected, certificate),
    }),
    // grpc-js always sends a server name, and Node objects to an IP address there. The check above is not affected.
    channelOptions: { "grpc.ssl_target_name_override": isIP(expected) ? "kvrelay.invalid" : expected },
  };
}
