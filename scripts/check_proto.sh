#!/bin/sh
# Lints the protos in the folder given (default: proto/), and refuses changes that would break users of its baseline.
# The baseline is a file and no git revision, so that a shallow clone or an archive can be checked with no network.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PATH=$root/.tools/bin:$PATH
"$root/scripts/install_tools.sh" buf
command -v buf >/dev/null || exit 0 # the installer has said why, and has failed if that is an error
cd "${1:-$root/proto}"
buf lint
buf breaking --against buf.baseline.binpb ||
    { echo "These changes break existing clients or servers: add to the protos instead." >&2; exit 1; }
