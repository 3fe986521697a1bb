"""Runs a module on the simulator: `simulated SIMULATOR MODULE ARGUMENTS...`."""

import runpy
import sys

from tests.support import modules

if __name__ == "__main__":
    modules.install(sys.argv[1])
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__")
