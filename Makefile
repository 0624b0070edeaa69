# `make demo` and `make test` set up all that they need. CMAKE_ARGS reaches the llama.cpp build: see docs/install.md.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-vulkan check bench setup tools engine wheel proto baseline lock clean always

demo: $(READY)
	$(BIN)/kvrelay demo

# Tests start hundreds of processes, and where Python writes no bytecode each would compile the source again.
test: $(READY) tools
	$(BIN)/python -m compileall -q sdk/python common coordinator worker chaos cli
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

# The handoff, cache and failover tests between Vulkan and the CPU, each way round. See docs/install.md.
ON_VULKAN := $(BIN)/pytest -q -p on_vulkan --vulkan
HANDOFF_TESTS := -m 'not real_model' tests/cluster/test_handoff.py tests/cluster/cache/test_reuse.py
test-vulkan: $(READY) .tools/vulkan/libggml-vulkan.so
	PYTHONPATH=tests $(BIN)/python -m on_vulkan vulkan_shaders
	$(ON_VULKAN) decode,both $(HANDOFF_TESTS)
	$(ON_VULKAN) prefill $(HANDOFF_TESTS)
	$(ON_VULKAN) both -m '' -k every_family tests/cluster/test_moving.py
	$(ON_VULKAN) all tests/cluster/test_failover.py

.tools/vulkan/libggml-vulkan.so: requirements.lock | $(READY)
	scripts/build_vulkan.sh

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && scripts/generate_proto.sh "$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/kvrelay/v1" sdk/python/kvrelay/v1 || \
		{ echo "The generated code does not match proto/: run make proto."; exit 1; }
	scripts/check_proto.sh

bench: $(READY)
	$(BIN)/kvrelay bench --workload handoff

setup: $(READY)

# The programs that tests run: etcd, grpcurl, Chromium and others.
tools:
	@scripts/install_tools.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "kvrelay needs Python 3.11 or newer: try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

# With CMAKE_ARGS set, the installed llama.cpp is compared with them every time.
$(READY): requirements.lock pyproject.toml scripts/install_locked.py $(if $(CMAKE_ARGS),always) | $(BIN)/pip
	@$(BIN)/python scripts/install_locked.py
	@touch $@

always:

# Compiles llama.cpp again, with CMAKE_ARGS or else with the flags of the installed build.
engine: | $(BIN)/pip
	@$(BIN)/python scripts/install_locked.py --compile
	@touch $(READY)

# llama.cpp for any CPU of this architecture, and kvrelay, as wheels in dist/ to install on other hosts.
wheel: | $(BIN)/pip
	rm -f dist/llama_cpp_python-*.whl dist/kvrelay-*.whl
	@$(BIN)/python scripts/build_engine.py --portable dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

proto: $(READY)
	scripts/generate_proto.sh

# For a release: from now on `make check` protects all that proto/ holds today.
baseline:
	KVRELAY_REQUIRE_TOOLS=1 scripts/check_proto.sh
	PATH="$(CURDIR)/.tools/bin:$$PATH" buf build proto --exclude-source-info --output proto/buf.baseline.binpb

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make lock" pyproject.toml --output-file requirements.lock

clean:
	rm -rf .venv .tools dist $(addprefix sdk/typescript/,node_modules dist src/gen)
