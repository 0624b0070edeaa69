"""Choosing what fits, on a model of round numbers; and the free memory that it is held against."""

import itertools

import psutil
import pytest

from kvrelay_worker.engine.fit import HOST, Freedom, Problem, Sizing, Usage, changes, choose, grow
from kvrelay_worker.errors import ModelError
from kvrelay_worker.startup import host_memory

MIB = 1 << 20
LAYERS = 41  # with the output
WANTED = Sizing(16384, LAYERS)
OPEN = Freedom(4096, layers=True, experts=True, split=True)


def problem(*gpu_mib, host_mib=100_000, expert_mib=0, contexts=1, slot_mib=0):
    """A layer is 100 MiB, its experts, and 1 MiB for each 1,024 tokens. A device in use has 50 MiB of buffers."""
    gpus = [f"GPU{index}" for index in range(len(gpu_mib))]

    def needs(sizing):
        first = LAYERS - sizing.gpu_layers if gpus else LAYERS
        shares = sizing.tensor_split or [1] * len(gpus)
        ends = [end / sum(shares) for end in itertools.accumulate(shares)]
        usage = {}
        for layer in range(LAYERS):
            place = (layer - first) / max(sizing.gpu_layers, 1)
            device = HOST if layer < first else next(gpu for gpu, end in zip(gpus, ends, strict=True) if place < end)
            experts = Usage(expert_mib * MIB * (layer < LAYERS - 1))
            own = Usage(100 * MIB, sizing.context_tokens * 1024 * contexts + sizing.slots * slot_mib * MIB)
            for name, part in ((device, own), (HOST if layer < sizing.cpu_moe_layers else device, experts)):
                usage[name] = usage.get(name, Usage(buffers=50 * MIB)) + part
        return usage

    room = {gpu: mib * MIB for gpu, mib in zip(gpus, gpu_mib, strict=True)} | {HOST: host_mib * MIB}
    return Problem(needs, room, gpus, LAYERS, expert_mib > 0, contexts)


@pytest.mark.parametrize(
    ("machine", "flags"),
    [
        (problem(), ""),
        (problem(4806), ""),
        (problem(3000, 2000), ""),
        (problem(host_mib=4150 + 41 * 8), "--ctx 8192"),
        (problem(host_mib=4150 + 41 * 8 * 4, contexts=4), "--ctx 32768"),
        (problem(4150 + 41 * 8), "--ctx 8192"),
        (problem(50 + 20 * 104), "--ctx 4096 --gpu-layers 20"),
        (problem(50 + 20 * 108), "--ctx 8192 --gpu-layers 20"),  # a 21st layer does not fit, so tokens get the rest
        (problem(0), "--gpu-layers 0"),
        (problem(50 + 41 * 104 + 10 * 500, expert_mib=500), "--ctx 4096 --n-cpu-moe 30"),
        (problem(50 + 20 * 104, expert_mib=500), "--ctx 4096 --gpu-layers 20 --n-cpu-moe 40"),
        (
            problem(50 + 5 * 104, 50 + 20 * 104, 50 + 3 * 104),
            "--ctx 4096 --gpu-layers 28 --tensor-split 5,20,3",
        ),
        # The last 8 layers keep their experts: 2 on the last GPU, with the output, and 6 on the one before.
        (
            problem(50 + 30 * 104, 50 + 8 * 104 + 6 * 500, 50 + 3 * 104 + 2 * 500, expert_mib=500),
            "--ctx 4096 --n-cpu-moe 32 --tensor-split 30,8,3",
        ),
    ],
)
def test_what_is_given_up_and_in_which_order(machine, flags):
    chosen = choose(WANTED, OPEN, machine)
    assert changes(WANTED, chosen, machine) == flags
    assert not machine.over(chosen, list(machine.room))


@pytest.mark.parametrize(
    ("wanted", "freedom", "machine", "message"),
    [
        (
            WANTED,
            Freedom(),
            problem(host_mib=4478),
            r"CPU needs 4,806 MiB .* room for 4,478 MiB\. It fits with --ctx 8192\.",
        ),
        (WANTED, OPEN, problem(host_mib=4150 + 82), r"with 4096 tokens: CPU .* It fits with --ctx 2048\."),
        (WANTED, Freedom(), problem(4478), r"GPU0 needs .* It fits with --gpu-layers 38, or with --ctx 8192\."),
        (WANTED, Freedom(), problem(9806, expert_mib=500), r"It fits with --n-cpu-moe 30\."),
        (
            Sizing(16384, LAYERS, 0, (1, 1)),
            Freedom(),
            problem(4000, 1000),
            r"GPU1 needs .* with --tensor-split \d+,\d+",
        ),
        (WANTED, OPEN, problem(1000, host_mib=1000), r"CPU needs .* No --ctx or --gpu-layers helps: use a smaller"),
    ],
)
def test_a_refusal_names_the_device_and_flags_that_fit(wanted, freedom, machine, message):
    with pytest.raises(ModelError, match=message):
        choose(wanted, freedom, machine)


def test_what_was_given_is_kept():
    chosen = choose(WANTED, Freedom(layers=True), problem(50 + 10 * 116, expert_mib=0))
    assert (chosen.context_tokens, chosen.gpu_layers) == (16384, 10)
    chosen = choose(Sizing(16384, LAYERS, 0, (1, 1)), Freedom(layers=True), problem(9000, 50 + 10 * 116))
    assert (chosen.tensor_split, chosen.gpu_layers) == ((1, 1), 21)


GROWS = Freedom(4096, slots=True)


@pytest.mark.parametrize(
    ("freedom", "machine", "trained", "tokens", "slots"),
    [
        (GROWS, problem(4150 + 41 * 16), 131072, 16384, 8),
        (GROWS, problem(4150 + 41 * 64), 131072, 65536, 32),
        (GROWS, problem(4150 + 41 * 500), 131072, 512_000, 64),
        (GROWS, problem(80_000), 4096, 64 * 4096, 64),
        (GROWS, problem(80_000), 131072, 1 << 20, 64),
        (GROWS, problem(4150 + 41 * (32 + 16 * 2), slot_mib=2), 131072, 32768, 16),
        (GROWS, problem(0), 131072, 16384, 8),
        (Freedom(4096), problem(80_000), 4096, 8 * 4096, 8),
        (Freedom(4096), problem(80_000, contexts=8), 32768, 32768, 8),
        (Freedom(slots=True), problem(80_000), 131072, 16384, 8),
    ],
)
def test_the_pool_and_the_slots_grow_to_the_room(freedom, machine, trained, tokens, slots):
    grown = grow(WANTED, freedom, machine, trained)
    assert tokens * 0.97 < grown.context_tokens <= tokens
    assert slots - 1 <= grown.slots <= slots


def test_a_given_pool_gets_the_slots_that_fit():
    machine = problem(4150 + 41 * (128 + 20), slot_mib=1)
    assert grow(Sizing(131072, LAYERS), Freedom(slots=True), machine, 131072) == Sizing(131072, LAYERS, slots=20)


@pytest.mark.parametrize(
    ("membership", "mount", "limit", "use", "prefix", "unlimited"),
    [
        ("0::/pods/ours", "", "memory.max", "memory.current", "", "max"),
        ("4:memory:/pods/ours", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 1 << 62),
    ],
)
def test_free_memory_is_within_every_cgroup(tmp_path, membership, mount, limit, use, prefix, unlimited):
    def put(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def group(path, limit_bytes):
        put(f"sys/fs/cgroup/{mount}/{path}/{limit}", limit_bytes)
        put(f"sys/fs/cgroup/{mount}/{path}/{use}", 700)
        put(f"sys/fs/cgroup/{mount}/{path}/memory.stat", f"{prefix}active_file 10\n{prefix}inactive_file 20\nanon 670")

    assert host_memory.free_bytes(tmp_path) > MIB
    put("proc/self/cgroup", f"1:cpu:/other\n{membership}")
    group("pods/ours", unlimited)
    assert MIB < host_memory.free_bytes(tmp_path) <= psutil.virtual_memory().total
    group("pods", 2000)
    assert host_memory.free_bytes(tmp_path) == 1330
    group("pods/ours", 1000)
    assert host_memory.free_bytes(tmp_path) == 330
