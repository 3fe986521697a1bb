"""Flax NNX layers over the ops, and a loader for PyTorch's checkpoints.

Every layer takes these keywords:

  dtype: of the computation; by default what the inputs and the parameters promote to. Coordinates
    and softmaxes stay in float32 under a 16-bit one.
  param_dtype: of the parameters.
  implementation, deterministic_grad: as the ops take them.
  rngs: for the initial parameters.
"""

from jaxdeform._core.extras import needing as _needing

with _needing("flax", "jaxdeform.layers"):
    from jaxdeform.layers._attention import DeformAttention, GeometricKernelAttention
    from jaxdeform.layers._conv import DCNv4, DeformConv
    from jaxdeform.layers._prelu import PReLU
    from jaxdeform.layers._quadtree import QuadTreeAttention
    from jaxdeform.layers._state_dict import load_state_dict

__all__ = [
    "DCNv4",
    "DeformAttention",
    "DeformConv",
    "GeometricKernelAttention",
    "PReLU",
    "QuadTreeAttention",
    "load_state_dict",
]
