"""RoIAlign as in Faster R-CNN: 7x7 bins of 2x2 samples, on the map at stride 4."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdeform as jd
from benchmarks.workload import Contender, Workload, from_torch, installed, normal

STRIDE, BINS = 4, 7


def _pool(x: jax.Array, boxes: jax.Array, **options: Any) -> jax.Array:
    return jd.roi_align(x, boxes.astype(jnp.float32), BINS, spatial_scale=1 / STRIDE, **options)


def _torchvision(workload: Workload) -> Contender | None:
    if not installed("torchvision"):
        return None
    import torchvision

    def pool(x: Any, boxes: Any) -> Any:
        return torchvision.ops.roi_align(x, list(boxes.float()), BINS, 1 / STRIDE, 2, aligned=True)

    return from_torch(pool, workload, ((0, 3, 1, 2), None), (0, 1, 4, 2, 3))


def roi_align(
    dtype: Any, local: bool, *, shape: tuple[int, ...] = (2, 200, 336, 256), boxes: int = 256
) -> Workload:
    """`local` boxes have the sizes that a feature pyramid gives this level, and others any size.

    They are integers so that they get no gradient, as in torchvision.
    """
    rng, image = np.random.default_rng(0), STRIDE * np.array(shape[2:0:-1])
    sizes = rng.integers(16, 112 if local else image, (shape[0], boxes, 2))
    starts = rng.integers(0, image - sizes)
    corners = np.concatenate([starts, starts + sizes], -1, dtype=np.int32)
    work = shape[0] * boxes * BINS**2 * 16 * shape[-1]
    operands = normal(*shape).astype(dtype), corners
    return Workload(_pool, operands, work, {"torchvision": _torchvision})
