"""Flax NNX layers over the ops, and the way from PyTorch's checkpoints and back.

Every layer takes these keywords:

- `dtype`: of the computation; by default what the inputs and the parameters promote to. Coordinates
  and softmaxes stay in float32 under a 16-bit one.
- `param_dtype`: of the parameters.
- `implementation`, `deterministic_grad`: as the ops take them.
- `rngs`: for the initial parameters.

All but `PReLU` also take Flax's `precision`, `kernel_init` and `bias_init`. The initialisers apply
to the projections, or to `DeformConv`'s own kernel and bias. Whatever predicts offsets and weights
starts as the layer's authors start it.
"""

from jaxdeform._core.extras import require_flax as _require_flax

_require_flax("jaxdeform.layers")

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
