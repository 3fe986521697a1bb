"""Layer checkpoints that a release saved fill today's layers, whole, and give the same results."""

import jax
import jax.numpy as jnp
from flax import nnx

from tests.layers.examples import LAYERS
from tests.released.stored import each
from tests.support.harness import assert_close


@each("layers")
def test_a_checkpoint_still_loads(name, stored):
    example = LAYERS[name]
    graph, state = nnx.split(nnx.eval_shape(lambda: example.construct(rngs=nnx.Rngs(0))))
    variables = {".".join(map(str, key)): x for key, x in nnx.to_flat_state(state)}
    shapes = {key: x.shape for key, x in stored["state"].items()}
    assert {key: x.shape for key, x in variables.items()} == shapes
    for key, variable in variables.items():
        variable.set_value(jnp.asarray(stored["state"][key]))
    with jax.default_matmul_precision("highest"):
        result = nnx.jit(example.call)(nnx.merge(graph, state), stored["x"])
    assert_close(result, stored["result"])
