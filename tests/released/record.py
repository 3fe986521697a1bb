"""Records programs and checkpoints: `python -m tests.released.record FILE SIMULATOR`.

Run it in a checkout of the release, on the oldest JAX, whose exports every later one reads. A file
that is once recorded never changes. It gets only what the earlier files lack, and each entry has
its inputs and its results beside it.
"""

import sys

import jax
import numpy as np
from flax import nnx

import jaxdeform as jd
from jaxdeform._core.backends import BACKENDS
from tests.layers.examples import LAYERS
from tests.released.stored import recorded
from tests.support import cases, modules
from tests.support.harness import both_passes, push_forward

CASES = {
    **{name: build(channels=4) for name, build in cases.SAMPLERS.items()},
    "traced_table": cases.attention(channels=4, traced=True, gap=1, points=(2, 3)),
    "prelu": cases.prelu(axes=(3, 4, 20)),
}


def export(case, platforms, deterministic=False):
    """The forward, backward and tangent passes, for any batch size."""
    (batch,) = jax.export.symbolic_shape("b")
    specs = [
        jax.ShapeDtypeStruct(x.shape if i - 1 in case.shared else (batch, *x.shape[1:]), x.dtype)
        for i, x in enumerate((case.cotangent, *case.operands))
    ]
    options = {"implementation": "native", "deterministic_grad": deterministic}

    def run(cotangent, *operands):
        # Each operand is also its tangent, so that no more arguments have to be stored.
        _, tangent = push_forward(case, **options)({i: operands[i] for i in case.floats}, *operands)
        return [*jax.tree.leaves(both_passes(case, **options)(cotangent, *operands)), tangent]

    exported = jax.export.export(
        jax.jit(run), platforms=platforms, disabled_checks=jd.export_checks()
    )(*specs)
    return np.frombuffer(exported.serialize(), np.uint8)


def label_program():
    """Labels have no derivatives, and only the CPU has a call for them."""
    labels, points = (
        np.arange(12, dtype=np.uint8).reshape(3, 4, 1),
        np.float32([[1.2, 1.9], [7, 0]]),
    )
    run = jax.jit(lambda *x: [jd.sample(*x, method="nearest", fill_value=255).astype(np.float32)])
    exported = jax.export.export(run, disabled_checks=jd.export_checks())(labels, points)
    return {
        "programs/labels/arguments/0": labels,
        "programs/labels/arguments/1": points,
        "programs/labels/results/0": np.float32([[6], [255]]),
        "programs/labels/cpu": np.frombuffer(exported.serialize(), np.uint8),
    }


def main(path, simulator):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or they would hold file names.
    old = {f"{kind}/{name}/" for kind in ("layers", "programs") for _, name, _ in recorded(kind)}
    new_cases = {name: x for name, x in CASES.items() if f"programs/{name}/" not in old}
    entries = label_program()
    for name, example in LAYERS.items():
        layer = example.build()
        for key, value in nnx.to_flat_state(nnx.state(layer)):
            entries[f"layers/{name}/state/{'.'.join(map(str, key))}"] = value[...]
        entries[f"layers/{name}/x"] = example.x[:1]
        entries[f"layers/{name}/result"] = example.call(layer, example.x[:1])

    for name, case in new_cases.items():
        result, gradients = case.expected
        for i, x in enumerate((case.cotangent, *case.operands)):
            entries[f"programs/{name}/arguments/{i}"] = x
        tangent = case.expected_tangent({i: case.operands[i] for i in case.floats})
        for i, x in enumerate((result, *gradients.values(), tangent)):
            entries[f"programs/{name}/results/{i}"] = x.astype(np.float32)
        entries[f"programs/{name}/cpu"] = export(case, ["cpu"])

    # The simulator has the GPU's planner, and it replays these on the platform "cpu".
    modules.install(simulator)
    BACKENDS["cuda"] = BACKENDS["cpu"]
    for scatter in "atomic", "merged", "banded":
        for name, case in new_cases.items():
            with jd.use_plan(scatter=scatter):
                entries[f"programs/{name}/{scatter}"] = export(case, ["cpu", "cuda"])
    for name, case in new_cases.items():
        entries[f"programs/{name}/reproducible"] = export(case, ["cpu", "cuda"], True)
    with open(path, "xb") as file:  # Writing over a recorded file would lose its entries.
        np.savez_compressed(file, **{k: x for k, x in entries.items() if not k.startswith((*old,))})


if __name__ == "__main__":
    main(*sys.argv[1:])
