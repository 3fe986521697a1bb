"""Helpers for the small kernels that test the interpreter."""

import dataclasses

from tools.gpu_count import machine, probes


def edited(kernel, old, new):
    """With other text in its listing."""
    lines = [dataclasses.replace(x, text=x.text.replace(old, new)) for x in kernel.lines]
    assert lines != kernel.lines
    return dataclasses.replace(kernel, lines=lines)


def launch(*arguments, **options):
    return machine.Counts(*probes.run(*arguments, **options).by_line.sum(0))
