"""Compiles for H100s with the CUDA plugin, which needs no card if it is given a description."""

import dataclasses
import functools
import math
import re

import jax
import numpy as np
from jax.experimental import topologies

# XLA's GpuTargetConfigProto. With no name and versions, XLA would form no command buffers.
DEVICE = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3350 * 10**9,
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.24.0"',
    "cub_version": '"3.1.2"',
}
TARGET = f"""
gpu_device_info {{ {" ".join(f"{field}: {value}" for field, value in DEVICE.items())} }}
platform_name: "CUDA"
device_description_str: {DEVICE["name"]}
dnn_version_info {{ major: 9 minor: 24 }}
runtime_version {{ major: 13 }}
"""

_INSTRUCTION = r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)"
_MOVES_NO_DATA = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}


@functools.cache
def mesh(cards=1, kind="Auto"):
    jax.devices()  # Plugins load with the first backend.
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=TARGET, topology=f"1x1x{cards}"
    )
    return jax.sharding.Mesh(np.array(topology.devices), ("x",), (jax.sharding.AxisType[kind],))


@dataclasses.dataclass(frozen=True)
class Program:
    """Optimised HLO."""

    text: str

    @functools.cached_property
    def computations(self):
        found = re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", self.text, re.M | re.S)
        return dict(found)

    def called_by(self, opcode, roles):
        """The bodies that instructions of `opcode` call, with all that those call in turn."""
        pattern = rf" {opcode}\(.*?\b(?:{roles})=%?([\w.-]+)"
        names, pending = set(), re.findall(pattern, self.text)
        while pending:
            if (name := pending.pop()) not in names:
                names.add(name)
                pending += re.findall(
                    r"(?:calls|body|to_apply)=%?([\w.-]+)", self.computations[name]
                )
        return [self.computations[name] for name in names]

    def count(self, opcode):
        return len(re.findall(rf" {opcode}(?:-start)?\(", self.text))

    def kernels(self):
        """The bytes of each kernel's operands and results, by name, in a program with no loop."""
        entry = self.text[self.text.index("\nENTRY ") :]
        sizes, kernels = {}, {}
        for name, types, opcode, operands in re.findall(_INSTRUCTION, entry, re.M):
            sizes[name] = sum(
                math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
                for bits, shape in re.findall(r"[a-z](\d*)\[([\d,]*)\]", types)
            )
            if opcode not in _MOVES_NO_DATA:
                names = re.findall(r"%([\w.-]+)", operands)
                kernels[name] = sizes[name] + sum(sizes[operand] for operand in names)
        return kernels


def compile_for(function, *arguments, on=None, specs=None, **jit_options):
    """`specs` shard the arguments over the mesh `on`, which by default has one card."""
    on = on or mesh()

    def abstract(argument, spec):
        sharding = jax.NamedSharding(on, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), argument
        )

    types = map(abstract, arguments, specs or [jax.P()] * len(arguments))
    return Program(jax.jit(function, **jit_options).lower(*types).compile().as_text())
