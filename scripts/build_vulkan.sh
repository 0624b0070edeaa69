#!/bin/sh
# Compiles the pinned llama.cpp's Vulkan back end alone, as .tools/vulkan/libggml-vulkan.so.
# A worker loads it beside its ordinary build when GGML_BACKEND_PATH names that file.
# It needs cmake, micromamba, and Debian's libvulkan-dev, glslc and spirv-headers.
set -eu
cd "$(dirname "$0")/.."
prefix=$PWD/.tools/vulkan
mkdir -p "$prefix/source"

archive=$(cd tests && ../.venv/bin/python -c \
    'import pathlib, sys, llama_source; print(llama_source.source_archive(pathlib.Path(sys.argv[1])))' "$prefix")
tar -xzf "$archive" -C "$prefix/source" --strip-components 1
# Debian 12's Vulkan headers are too old, and its software device, which the tests use, crashes on a batch of three.
[ -d "$prefix/conda" ] || micromamba create --quiet --yes --prefix "$prefix/conda" \
    --override-channels --channel conda-forge libvulkan-headers mesa-lavapipe

cmake -S "$prefix/source/vendor/llama.cpp" -B "$prefix/build" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
    -DGGML_VULKAN=ON -DVulkan_INCLUDE_DIR="$prefix/conda/include" \
    -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
cmake --build "$prefix/build" --target ggml-vulkan --parallel "${JOBS:-$(nproc)}"
cp "$prefix/build/bin/libggml-vulkan.so" "$prefix/"
