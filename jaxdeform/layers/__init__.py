"""Flax NNX layers built on the ops, and conversion from and to PyTorch checkpoints.

Every layer takes these keywords:

- `dtype`: the dtype of the computation; by default what the inputs and the parameters promote to.
  With a 16-bit dtype, coordinates and softmaxes stay in float32.
- `param_dtype`: the dtype of the parameters.
- `implementation`, `deterministic_grad`: passed on to the ops.
- `rngs`: for the initial parameters.

All but `PReLU` also take Flax's `precision`, `kernel_init` and `bias_init`. The initialisers apply
to the projections, or to `DeformConv`'s kernel and bias. The sublayers that predict offsets and
weights are initialised as in the authors' code.
"""

from jaxdeform._core.extras import require_flax as _require_flax

_require_flax("flax", "jaxdeform.layers")

from jaxdeform.layers._aggregation import DCNv3, DCNv4
from jaxdeform.layers._attention import DeformAttention
from jaxdeform.layers._conv import DeformConv
from jaxdeform.layers._geometric import GeometricKernelAttention
from jaxdeform.layers._prelu import PReLU
from jaxdeform.layers._quadtree import QuadTreeAttention
from jaxdeform.layers._state_dict import load_state_dict, state_dict

__all__ = [
    "DCNv3",
    "DCNv4",
    "DeformAttention",
    "DeformConv",
    "GeometricKernelAttention",
    "PReLU",
    "QuadTreeAttention",
    "load_state_dict",
    "state_dict",
]
