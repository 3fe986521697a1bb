"""Trains a small deformable-attention model to undo a swirl in a photograph.

Each output pixel is a query. From its position alone, the model learns where in a pyramid of the
swirled photograph to look, and how to weight each sample. The coarse levels give gradients even to
locations that are far off, and the fine ones sharpen the picture.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage

import jaxdeform as jd
from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._plans import timing

SIDE, LEVELS, HEADS, CHANNELS, POINTS, HIDDEN, STEPS = 96, 3, 2, 32, 4, 32, 400

Parameters = dict[str, jax.Array]


def load() -> tuple[list[np.ndarray], np.ndarray]:
    """Returns a pyramid of the swirled photograph, and the original with one row per pixel."""
    photo = skimage.transform.resize(skimage.data.astronaut(), (SIDE, SIDE)).astype(np.float32)
    swirled = skimage.transform.swirl(photo, strength=1.2, radius=SIDE)
    pyramid = [
        skimage.transform.downscale_local_mean(swirled, (2**i, 2**i, 1)) for i in range(LEVELS)
    ]
    return [level - 0.5 for level in pyramid], photo.reshape(-1, 3) - 0.5


def initialize(key: jax.Array) -> Parameters:
    keys = jax.random.split(key, 3)
    embedding = jax.random.normal(keys[0], (3, HEADS * CHANNELS)) / np.sqrt(HEADS * CHANNELS)
    return {
        "value": embedding,
        "output": embedding.T,
        "position": 3 * jax.random.normal(keys[1], (2, HIDDEN // 2)),
        "shift": jnp.zeros((HIDDEN, 2)),
        "spread": 0.02 * jax.random.normal(keys[2], (HEADS, LEVELS, POINTS, 2)),
        "logits": jnp.zeros((HEADS, LEVELS * POINTS)),
    }


def predict(parameters: Parameters, pyramid: list[Any], implementation: Any) -> jax.Array:
    pixels, shapes = jd.pyramid.flatten(pyramid)
    value = (pixels @ parameters["value"]).reshape(-1, HEADS, CHANNELS)
    centers = jd.pyramid.reference_points(shapes[:1])[:, 0]
    phases = centers @ parameters["position"]
    shifts = 0.1 * jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1) @ parameters["shift"]
    locations = (centers + shifts)[:, None, None, None] + parameters["spread"]
    weights = jax.nn.softmax(10 * parameters["logits"]).reshape(HEADS, LEVELS, POINTS)
    weights = jnp.broadcast_to(weights, locations.shape[:-1])
    heads = jd.deform_attention(value, shapes, locations, weights, implementation=implementation)
    return heads.reshape(len(heads), -1) @ parameters["output"]


optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))


@functools.partial(jax.jit, static_argnames="implementation")
def train_step(state: Any, pyramid: list[Any], photo: Any, implementation: Any) -> tuple[Any, Any]:
    parameters, moments = state
    loss, gradients = jax.value_and_grad(
        lambda params: jnp.mean((predict(params, pyramid, implementation) - photo) ** 2)
    )(parameters)
    updates, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(parameters, updates), moments), loss


def main() -> None:
    platform = platform_of(jax.devices()[0])
    backend = BACKENDS.get(platform)
    module = backend.module if backend else None
    kernels = f"native kernels ({module.build_target()})" if module else "the XLA form"
    print(f"Undoing a swirl in a {SIDE} x {SIDE} photograph. Backend: {platform}, {kernels}.")

    pyramid, photo = jax.device_put(load())
    parameters = initialize(jax.random.key(0))
    state = parameters, optimizer.init(parameters)
    for step in range(STEPS + 1):
        state, loss = train_step(state, pyramid, photo, None)
        if step % 40 == 0:
            print(f"step {step:3}/{STEPS}  loss {loss:.5f}", flush=True)

    steps = [functools.partial(train_step, state, pyramid, photo, name) for name in (None, "xla")]
    jax.block_until_ready([step() for step in steps])  # Compiles the XLA form.
    default, xla = np.median(timing.race(steps, jax.devices()[0], fewest=11, seconds=0), axis=0)
    print(f'A step takes {default:.1f} ms, and {xla:.1f} ms with "xla": {xla / default:.1f}x.')


if __name__ == "__main__":
    main()
