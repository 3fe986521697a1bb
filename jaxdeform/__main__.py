"""Prints what is installed, and whether the kernels agree with plain JAX on each device."""

import argparse
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._report import checks, machine, races

_NO_KERNELS = "no kernels for this platform; the ops run as plain JAX"


def _devices() -> list[Any]:
    """The first device of each kind. The others run the same machine code."""
    first_of_kind: dict[str, Any] = {}
    for device in *jax.local_devices(), *jax.local_devices(backend="cpu"):
        first_of_kind.setdefault(device.device_kind, device)
    return list(first_of_kind.values())


def _quick_check() -> bool:
    print(*machine.installation(), sep="\n")
    all_passed = True
    for device in _devices():
        print(f"{device} ({device.device_kind}): ", end="", flush=True)
        if platform_of(device) not in BACKENDS:
            print(_NO_KERNELS)
            continue
        print(verdict := checks.summary(device))
        all_passed &= verdict.passed
    return all_passed


def _report(seconds: float) -> bool:
    # Neither a compilation nor a call can be interrupted, so the last one must start early.
    deadline, all_passed = time.perf_counter() + 0.9 * seconds, True
    facts = *machine.installation(), *machine.processor()
    print("## jaxdeform report\n", *(f"- {x}" for x in facts), sep="\n")
    for device in _devices():
        print(f"\n### Results on {device} ({device.device_kind})\n")
        if platform_of(device) not in BACKENDS:
            print(f"There are {_NO_KERNELS}.")
            continue
        passed, table = checks.table(device)
        print(f'Largest relative difference from "xla", of results and derivatives.\n\n{table}')
        all_passed &= passed
    device = jax.local_devices()[0]
    if (backend := BACKENDS.get(platform_of(device))) and backend.module:
        with warnings.catch_warnings(record=True) as caught:
            passed, table = races.race(deadline)
        print(f"\n### Speed on {device} ({device.device_kind})\n")
        clock = "of kernel time " if device.platform == "gpu" else ""
        print(f"Milliseconds {clock}for both passes together, with default plans.\n\n{table}")
        # One of the warnings says if a GPU's times came from the wall clock.
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"\nWarning: {message}")
        all_passed &= passed
    return all_passed


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxdeform", description=__doc__)
    parser.add_argument(
        "--report",
        action="store_true",
        help="check and time every op, and print Markdown to paste into an issue",
    )
    parser.add_argument("--seconds", type=float, default=120, help="the report's rough time limit")
    arguments = parser.parse_args(argv)
    # The CPU computes the expected results, and the tuner's callbacks run on it.
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    return int(not (_report(arguments.seconds) if arguments.report else _quick_check()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
