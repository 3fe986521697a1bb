"""Values and gradients against a PyTorch function, which runs in float64."""

import copy

import jax
import numpy as np
import torch

from jaxdeform import layers
from tests.support.harness import assert_close, native_calls


def tensor(x):
    x = np.asarray(x)
    is_float = x.dtype.kind == "f"
    return torch.tensor(x.astype(np.float64) if is_float else x, requires_grad=is_float)


def perturbed(module):
    """In a new model the offsets ignore the query, and attention barely shows in the result."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module.double().eval()


def assert_goes_back(ours, theirs):
    """`state_dict` strictly refills a blank copy of the module that `ours` was loaded from."""
    saved, blank = layers.state_dict(ours), copy.deepcopy(theirs)
    assert saved.keys() == theirs.state_dict().keys()
    for x in blank.state_dict().values():
        x.zero_()
    blank.load_state_dict({name: torch.from_numpy(x) for name, x in saved.items()})
    torch.testing.assert_close(blank.state_dict(), theirs.state_dict(), rtol=1e-6, atol=0)


def assert_agree(ours, theirs, arrays, implementation, tolerance=None):
    """Both functions take `arrays`, which are float32, and give results of one layout."""
    tensors = [tensor(x) for x in arrays]
    expected = theirs(*tensors)
    cotangent = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    gradients = torch.autograd.grad(expected, tensors, tensor(cotangent), materialize_grads=True)

    def run(*operands):
        result, pull_back = jax.vjp(lambda *a: ours(*a, implementation=implementation), *operands)
        return result, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(run).lower(*arrays).compile()
    assert bool(native_calls(compiled.as_text())) == (implementation == "native")
    assert expected.abs().max() > 0.1
    for i, (actual, peer) in enumerate(zip(compiled(*arrays), [expected, *gradients], strict=True)):
        assert_close(np.asarray(actual), peer.detach().numpy(), tolerance, label=f"output {i}")
