"""`python -m jaxdeform`, with and without `--report`."""

import re

import jax
import pytest

import jaxdeform as jd
from jaxdeform import __main__ as command
from jaxdeform._ops import prelu
from jaxdeform._report import sections, workloads
from tests.support import processes
from tests.support.cases import OPS


@pytest.fixture
def small_report(patch):
    """A report on one device, with PReLU alone."""
    only_prelu = {"prelu": workloads.SMALL["prelu"]}
    patch(sections, "SMALL", only_prelu)
    patch(sections, "STANDARD", only_prelu)
    patch(command, "_FAMILIES", ["prelu"])
    patch(command, "_devices", lambda: jax.devices()[:1])


def test_the_report_has_a_call_of_every_op():
    assert workloads.SMALL.keys() == OPS.keys()
    for name, build in workloads.SMALL.items():
        workload = build()
        assert {plan.op for plan in jd.explain(workload.both_passes(), *workload.operands)} == {
            name
        }


@pytest.mark.slow
def test_the_report_checks_and_times(small_report, capsys):
    assert command.main(["--report"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^\| prelu +\| ok: \S+ +\| ok: ", printed, re.MULTILINE)
    for dtype in "float32", "bfloat16":
        assert re.search(rf"^\| prelu, {dtype} +(\| [\d.]+ +){{5}}\| prelu", printed, re.MULTILINE)


def test_the_report_says_when_time_ran_out(small_report, capsys):
    assert command.main(["--report", "--seconds", "0"]) == 0
    assert "Time ran out after 0 of 2 workloads" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["--report", "--seconds", "0"]], ids=["quick", "report"])
def test_a_wrong_kernel_fails(arguments, small_report, patch, capsys):
    forward = prelu.Prelu.forward
    patch(prelu.Prelu, "forward", lambda *arguments: 1.01 * forward(*arguments))
    assert command.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_the_quick_check_names_each_backend_and_passes():
    printed = processes.output(processes.python("-m", "jaxdeform"))
    assert f"jaxdeform {jd.__version__}, jax {jax.__version__}" in printed
    parts = "cpu: loaded, instruction set", "cuda:", "rocm:"
    assert all(f"\n{part}" in printed for part in parts)
    assert "ok: native differs" in printed


def test_the_quick_check_fails_without_kernels():
    code = "import sys; sys.modules['jaxdeform._cpu'] = None\n"
    code += "import runpy; runpy.run_module('jaxdeform', run_name='__main__')"
    assert "cpu: missing" in processes.output(processes.python("-c", code), status=1)
