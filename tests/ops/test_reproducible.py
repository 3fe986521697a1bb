"""`deterministic_grad`: the same bits in whatever order threads run."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdeform._sampling import calls
from tests.support import cases, harness
from tests.support.cases import OPS, SAMPLERS
from tests.support.harness import check, evaluate

pytestmark = pytest.mark.skipif(not harness.backend().is_gpu, reason="CPU kernels always repeat")


def colliding(name):
    if name == "prelu":
        return cases.prelu(axes=(9, 3, 700))
    image = {"1d": (63,), "3d": (3, 4, 5)}.get(name[-2:], (9, 7))
    sizes = {"image": image} if cases.has_window(name) else {"queries": 90}
    return SAMPLERS[name](**sizes)


def distinct_gradients(case, **options):
    runs = [run for _ in range(2) for run in evaluate(case, "native", **options)]
    for variant, result, gradients in runs:
        harness.assert_matches_oracle(case, result, gradients, variant)
    assert len({result.tobytes() for _, result, _ in runs}) == 1
    return len({b"".join(x.tobytes() for x in gradients.values()) for _, _, gradients in runs})


@pytest.mark.parametrize("name", OPS | SAMPLERS)
def test_colliding_samples_give_the_same_bits(name):
    assert distinct_gradients(colliding(name), deterministic_grad=True) == 1


@pytest.mark.parametrize("name", SAMPLERS)
def test_atomics_do_not(name):
    if not harness.is_simulated():
        pytest.skip("only the simulator is sure to change the order")
    assert distinct_gradients(colliding(name)) > 1


def test_the_xla_flag_asks_for_it_too(patch, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    patch(calls, "SORTED_CHUNK", calls.SORTED_CHUNK)  # Forget what was lowered without it.
    assert distinct_gradients(colliding("deform_attention")) == 1


@pytest.mark.parametrize("chunk", [1, 5, 64])
def test_all_samples_on_one_pixel(chunk, patch):
    patch(calls, "SORTED_CHUNK", chunk)
    case = cases.attention(queries=150, masked=True)
    case = case.put(1, np.full_like(case.operands[1], 0.4))
    assert distinct_gradients(case, deterministic_grad=True) == 1


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("name", SAMPLERS)
def test_dtypes_and_widths(name, channels, dtype, x64):
    check(SAMPLERS[name](channels=channels).astype(dtype), "native", deterministic_grad=True)


@pytest.mark.parametrize("name", OPS)
def test_a_failed_launch_raises(name):
    if not harness.is_simulated():
        pytest.skip("only the simulator fails on request")
    case = OPS[name]()
    harness.configure_simulator(fail=True)
    try:
        with pytest.raises(Exception, match="could not be launched: no kernel image"):
            case.function(*case.operands).block_until_ready()
    finally:
        harness.configure_simulator()
