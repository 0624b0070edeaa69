# A CPU image. llama.cpp is compiled for the CPU that builds it; for other machines, pass
# --build-arg CMAKE_ARGS=-DGGML_NATIVE=OFF, which on x86-64 asks for no more than AVX2.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/kvrelay
ARG CMAKE_ARGS=""
COPY requirements.lock /src/
# In a layer of its own, since it takes minutes.
RUN /opt/kvrelay/bin/pip install --no-cache-dir --constraint /src/requirements.lock llama-cpp-python
COPY . /src
RUN /opt/kvrelay/bin/pip install --no-cache-dir --constraint /src/requirements.lock /src

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home kvrelay && install -d -o kvrelay /home/kvrelay/.cache
COPY --from=build /opt/kvrelay /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH
USER kvrelay
ENTRYPOINT ["kvrelay"]
