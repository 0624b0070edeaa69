#!/bin/sh
# Writes the Python code for proto/ into the folder given (default: the SDK). Run it through `make proto`.
set -eu
out=${1:-sdk/python}
PATH="$PWD/.venv/bin:$PATH" python -m grpc_tools.protoc -I proto \
    --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" \
    proto/kvrelay/v1/*.proto
