"""Checks the sm_90 machine code in a CUDA build folder: wide loads, vector atomics, no spills."""

import collections
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

# Instructions that the float32 and bfloat16 kernels with 16-byte accesses must have.
REQUIRED = {
    "Gather": ["LDG.E.128", "STG.E.128"],
    "DotAndScatter": ["LDG.E.128", "REDG.E.ADD.F32x4"],
    "MergedScatter": ["LDS.128", "REDG.E.ADD.F32x4"],
    "SumRuns": ["STG.E.128"],
    "SumRunsV1": ["LDG.E.128", "STG.E.128"],
    "SumParts": ["LDG.E.128"],
    "BandedScatter": ["LDG.E.128", "STG.E.128"],
    "RoundSums": ["LDG.E.128", "STG.E.128"],
    "PreluColumns": ["LDG.E.128", "STG.E.128"],
    "PreluRuns": ["LDG.E.128", "STG.E.128"],
}
SPILLS = ("STL", "LDL")


def kernels(folder):
    """Yields each kernel's body type and the count of each of its opcodes."""
    tools = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0], "bin")
    environment = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    for path in sorted(folder.glob("*_cuda.o")):
        command = ["cuobjdump", "-sass", "-arch", "sm_90", path]
        listing = subprocess.check_output(command, env=environment, text=True)
        listing = subprocess.check_output(["c++filt"], input=listing, text=True)
        for function in listing.split("Function : ")[1:]:
            name = re.sub(r"jaxdeform::(gpu::|released::)?", "", function.partition("\n")[0])
            opcodes = re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)", function)
            yield re.search(r"Kernel<(.*?) ?>\(", name)[1], collections.Counter(opcodes)


def count(opcodes, prefixes):
    return sum(n for opcode, n in opcodes.items() if opcode.startswith(prefixes))


def main():
    faults, checked = [], collections.Counter()
    for name, opcodes in kernels(Path(sys.argv[1])):
        if "<double" not in name and (spills := count(opcodes, SPILLS)):
            faults.append(f"{name} has {spills} accesses to local memory")
        match = re.match(r"(\w+)<(float, 4|BFloat16, 8|float, Samples)", name)
        if match and match[1] != "Points":
            checked[match[1]] += 1
            if match[1] == "Gather" and count(opcodes, "STG") > count(opcodes, "STG.E.128"):
                faults.append(f"{name} has narrow stores")
            faults += [f"{name} lacks {x}" for x in REQUIRED[match[1]] if not count(opcodes, x)]
    faults += [f"no {name} kernel was found" for name in REQUIRED if not checked[name]]
    print(*faults, f"machine code: {checked.total()} kernels read, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
