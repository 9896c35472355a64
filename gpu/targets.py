"""Compile a kernel of the bridge for a GPU that is not there, and count its work."""

import functools
import math
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import torch
from jax.experimental import topologies

from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.interop.runtime import handoff
from loopgrad.ops.tracing.jax_internals import cuda_folder


@dataclass(frozen=True)
class Card:
    """What XLA's compiler reads of a GPU. The figures are those of NVIDIA's SXM models."""

    name: str
    capability: str
    machine: str  # as `ptxas` calls it
    cores: int
    lanes: int  # of float32, in a core
    gigahertz: float
    shared_kib: int  # of a core
    cache_mib: int
    gigabytes_per_s: int


CARDS = {
    "H100": Card(
        "H100 80GB HBM3",
        "major: 9 feature_extension: ACCELERATED_FEATURES",
        "sm_90",
        132,
        128,
        1.98,
        228,
        50,
        3352,
    ),
    "A100": Card("A100-SXM4-80GB", "major: 8", "sm_80", 108, 64, 1.41, 164, 40, 2039),
}

_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


@dataclass(frozen=True)
class Cost:
    launches: float  # of kernels and copies; infinite if a loop's length is not known
    scratch_mb: float
    compile_s: float
    registers: int = 0  # of a thread, in the fused kernel that has the most
    spilled: int = 0  # bytes of registers that a thread stores, likewise


def cost_of(kernel: Kernel, card: Card) -> Cost:
    start, here = time.perf_counter(), _sharding(card)
    options = handoff.options_for(kernel.target._replace(device=torch.device("cuda", 0)))
    with kernel.lowering() as (fn, inputs):
        avals = [spec.aval() for spec in inputs]
        abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in avals]
        lowered = jax.jit(fn, out_shardings=here).lower(*abstract)
        compiled = lowered.compile(options)
    uses = [(0, 0), *(assembled(ptx, card) for ptx in ptx_in(lowered.as_text()))]
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    assert memory is not None
    return Cost(
        launches(compiled.as_text() or ""),
        memory.temp_size_in_bytes / 1e6,
        seconds,
        *map(max, zip(*uses, strict=True)),
    )


def ptx_in(stablehlo: str) -> list[str]:
    """The fused kernels of a module. MLIR writes an awkward byte as two hexadecimal digits."""
    texts = dict.fromkeys(re.findall(r'kernel_data = "([^"]*)"', stablehlo))
    return [re.sub(r"\\(\w\w)", lambda found: chr(int(found[1], 16)), text) for text in texts]


def assembled(ptx: str, card: Card) -> tuple[int, int]:
    """A thread's registers and spilled bytes. XLA does not look at the PTX, but `ptxas` does."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="ascii")
        command = [f"{cuda_folder}/bin/ptxas", "--verbose", "-arch", card.machine, "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"ptxas refuses a kernel: {done.stderr}")
    registers, spills = (
        re.findall(x, done.stderr) for x in (r"(\d+) registers", r"(\d+) bytes spill stores")
    )
    return max(map(int, registers)), sum(map(int, spills))


def launches(hlo: str) -> float:
    """How many kernels and copies one run of an optimised module starts."""
    computations: dict[str, list[str]] = {}
    for line in hlo.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            lines = computations["ENTRY" if head[1] else head[2]] = []
        elif re.match(r" +(ROOT )?%\S+ = ", line):
            lines.append(line)

    def in_computation(name: str) -> float:
        return sum(map(in_instruction, computations[name]))

    def in_instruction(line: str) -> float:
        opcode = re.findall(r" ([a-z][\w-]*)\(", line)[0]
        if opcode == "while":
            trips = re.findall(r'known_trip_count":\{"n":"(\d+)', line)
            body = in_computation(re.findall(r"body=%([\w.-]+)", line)[0])
            return int(trips[0]) * body if trips else math.inf
        if opcode in ("call", "async-start", "conditional"):
            called = re.findall(r"%([\w.-]+)", line.partition(f" {opcode}(")[2])
            return max(in_computation(name) for name in called if name in computations)
        return opcode not in _NO_LAUNCH and not opcode.endswith("-done")

    return in_computation("ENTRY")


@functools.cache
def _sharding(card: Card) -> Any:
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ {card.capability} }}
            core_count: {card.cores}
            fpus_per_core: {card.lanes}
            clock_rate_ghz: {card.gigahertz}
            shared_memory_per_core: {card.shared_kib << 10}
            shared_memory_per_block_optin: {card.shared_kib - 1 << 10}
            shared_memory_per_block: {48 << 10}
            l2_cache_size: {card.cache_mib << 20}
            memory_bandwidth: {card.gigabytes_per_s * 10**9}
            device_memory_size: {79 << 30}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            registers_per_block_limit: {1 << 16}
            registers_per_core_limit: {1 << 16}
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: {2**16 - 1}
            block_dim_limit_z: {2**16 - 1}
        }}
    """
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(topology.devices[0])
