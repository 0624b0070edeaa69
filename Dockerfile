# docker build --tag kvrelay .
# docker build --tag kvrelay:cuda --build-arg BACKEND=cuda .
ARG BACKEND=cpu
ARG CUDA_VERSION=12.8.1

FROM ubuntu:24.04 AS cpu-build
ENV BACKEND_ARGS=""
FROM ubuntu:24.04 AS cpu-run

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-build
# T4 to RTX 50. llama.cpp's own list leaves T4, A100 and H100 to compile their kernels during the first request.
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90;120-real"
ENV BACKEND_ARGS="-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}"
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda-run

FROM ${BACKEND}-build AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/kvrelay
ARG CMAKE_ARGS=""
COPY requirements.lock /src/
COPY scripts/build_engine.py scripts/engine.cmake /src/scripts/
# In a layer of its own, since it takes minutes. Back ends load at run time: the best for the CPU, and CUDA if it can.
RUN CMAKE_ARGS="$BACKEND_ARGS $CMAKE_ARGS" /opt/kvrelay/bin/python /src/scripts/build_engine.py --portable /wheels \
    && /opt/kvrelay/bin/pip install --no-cache-dir --constraint /src/requirements.lock /wheels/*.whl
COPY . /src
RUN /opt/kvrelay/bin/pip install --no-cache-dir --constraint /src/requirements.lock "/src[otel]"

FROM ${BACKEND}-run
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 kvrelay && useradd --uid 10001 --gid 10001 --home-dir /models --create-home kvrelay
COPY --from=build /opt/kvrelay /opt/kvrelay
# Downloads, and all else that a worker keeps, go under the home folder: mount a volume there.
ENV PATH=/opt/kvrelay/bin:$PATH HOME=/models
# A number, or Kubernetes cannot tell that it is not root.
USER 10001:10001
ENTRYPOINT ["kvrelay"]
