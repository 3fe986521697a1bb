"""Random calls of every op, with sizes that no benchmark would choose."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdeform as jd
from benchmarks.workload import Workload, off_the_kinks


@dataclasses.dataclass(frozen=True)
class Call:
    """A call's sizes. Its operands are drawn only if it is to be timed."""

    label: str
    work: float  # Approximate cost in multiply-adds, including geometry and memory traffic.
    build: Callable[[], Workload]


class Draw:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.dtype = jnp.dtype(self.one_of("float32", "float32", "bfloat16", "float16", "float64"))
        self.wide = jnp.promote_types(self.dtype, np.float32)
        self.rank = self.one_of(1, 2, 2, 2, 3)
        self.batch = self.one_of(1, self.size(1, 16))

    def one_of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def size(self, low: int, high: int) -> int:
        """Draws a log-uniform integer from `low` to `high`."""
        return int(math.exp(self.rng.uniform(math.log(low), math.log(high + 1))))

    def channels(self) -> int:
        return self.one_of(self.size(1, 8), self.size(1, 160), 2 ** self.size(3, 7))

    def sides(self, most_pixels: int) -> tuple[int, ...]:
        side = self.size(30, most_pixels) ** (1 / self.rank)
        return tuple(math.ceil(side * self.rng.uniform(0.6, 1.5)) for _ in range(self.rank))

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32).astype(self.dtype)

    def pixels(self, sides: Any, *shape: int) -> np.ndarray:
        """Draws positions: uniform, or sweeping the image in query order with 2 pixels of noise."""
        shape = (*shape, self.rank)
        places = self.rng.random(shape, np.float32)
        if self.one_of(True, False):
            index = np.arange(shape[1])[:, None] / shape[1]
            whole = np.reshape(sides, (-1, self.rank))[0]
            places = index * np.cumprod([1, *whole[:-1]]) % 1
            places = places.reshape(shape[1], *[1] * (len(shape) - 3), self.rank)
        noise = 2 * self.rng.standard_normal(shape, np.float32)
        return off_the_kinks(places * sides + noise).astype(self.wide)

    def call(self, name: str, sizes: str, work: float, op: Any, operands: Any) -> Call:
        label = f"{name}, {self.dtype}, batch {self.batch}, {sizes}"
        return Call(label, self.batch * work, lambda: Workload(op, operands(), 0, {}))


def _shape(sides: Any) -> str:
    return "x".join(map(str, sides))


def attention(draw: Draw, rule: str) -> Call:
    first = draw.sides(4 << 20)
    levels = [tuple(-(-side // 2**i) for side in first) for i in range(draw.size(1, 4))]
    keys, heads, channels = sum(map(math.prod, levels)), draw.size(1, 16), draw.channels()
    queries, points = draw.one_of(keys, draw.size(20, 100_000)), draw.size(1, 16)
    shape = (draw.batch, queries, heads, len(levels), points)

    def operands() -> list[np.ndarray]:
        sides = np.array(levels)[:, None]
        pixels = draw.pixels(sides, *shape)
        locations = pixels if rule == "geometric" else (pixels + 0.5) / sides
        if rule != "bilinear":  # Keep away from rounding ties too.
            locations = np.floor(pixels) if rule == "geometric" else np.floor(pixels) / sides
        stored = np.int32 if rule == "geometric" else draw.wide
        value = draw.normal(draw.batch, keys, heads, channels)
        return [value, locations[..., ::-1].astype(stored), draw.normal(*shape)]

    def op(value: jax.Array, *rest: jax.Array, **options: Any) -> jax.Array:
        if rule == "geometric":
            return jd.geometric_kernel_attention(value, levels, *rest, **options)
        return jd.deform_attention(value, levels, *rest, method=rule, **options)  # type: ignore[arg-type]

    corners = 2**draw.rank if rule == "bilinear" else 1
    work = heads * (
        queries * len(levels) * points * corners * (channels + 16) + 4 * keys * channels
    )
    sizes = f"{len(levels)} levels from {_shape(first)}, {queries} queries, {points} points"
    return draw.call(
        f"attention {rule}", f"{sizes}, {heads} heads of {channels}", work, op, operands
    )


def sample(draw: Draw, name: str) -> Call:
    """`name` is "sample", "splat" or "local_correlation"."""
    sides, channels = draw.sides(4 << 20), draw.channels()
    points = draw.one_of(math.prod(sides), draw.size(100, 1_000_000))
    method = draw.one_of("nearest", "linear", "linear", "cubic")
    padding = draw.one_of("zeros", "border", "reflect", "mirror", "wrap")
    samples = [draw.size(1, 81)] if name == "local_correlation" else []

    def operands() -> list[np.ndarray]:
        vectors = [] if name == "sample" else [draw.normal(draw.batch, points, channels)]
        x = [] if name == "splat" else [draw.normal(draw.batch, *sides, channels)]
        return [*vectors, *x, draw.pixels(np.array(sides), draw.batch, points, *samples)]

    shape = {"shape": (draw.batch, *sides)} if name == "splat" else {}
    corners = {"nearest": 1, "linear": 2, "cubic": 4}[method] ** draw.rank
    return draw.call(
        f"{name} {method} {padding}",
        f"{_shape(sides)}x{channels}, {_shape([points, *samples])} points",
        points * math.prod(samples) * corners * (channels + 16) + 4 * math.prod(sides) * channels,
        functools.partial(getattr(jd, name), method=method, padding=padding, **shape),
        operands,
    )


def roi_align(draw: Draw) -> Call:
    sides, channels = (draw.size(8, 400), draw.size(8, 400)), draw.channels()
    boxes, bins, ratio = draw.size(1, 2000), draw.size(1, 14), draw.size(1, 4)

    def operands() -> list[np.ndarray]:
        """The boxes are integers, and so get no gradient."""
        corners = np.sort(draw.rng.integers(0, sides[::-1], (draw.batch, boxes, 2, 2), np.int32), 2)
        return [draw.normal(draw.batch, *sides, channels), corners.reshape(draw.batch, boxes, 4)]

    def op(x: jax.Array, corners: jax.Array, **options: Any) -> jax.Array:
        return jd.roi_align(x, corners.astype(draw.wide), bins, sampling_ratio=ratio, **options)

    return draw.call(
        "roi_align",
        f"{_shape(sides)}x{channels}, {boxes} boxes of {bins}x{bins} bins, ratio {ratio}",
        boxes * (2 * bins * ratio) ** 2 * (channels + 16) + 4 * math.prod(sides) * channels,
        op,
        operands,
    )


def window(draw: Draw, is_conv: bool) -> Call:
    sides, stride = draw.sides(1 << 18), draw.one_of(1, 1, 1, 2, 3)
    taps = (draw.one_of(1, 2, 3, 3, 3, 5),) * draw.rank
    groups, channels = draw.one_of(1, draw.size(1, 16), draw.size(1, 128)), draw.channels()
    total = groups * channels
    feature_groups = draw.one_of(1, 1, 1, groups, total)
    features = feature_groups * draw.one_of(
        total // feature_groups, draw.size(1, 256 // min(feature_groups, 128))
    )
    shape = (draw.batch, *(-(-side // stride) for side in sides), groups, *taps)

    def operands() -> list[np.ndarray]:
        x = draw.normal(draw.batch, *sides, total)
        offsets = off_the_kinks(2 * draw.normal(*shape, draw.rank).astype(np.float32))
        kernel = [draw.normal(*taps, total // feature_groups, features) / 8] if is_conv else []
        return [x, *kernel, offsets.astype(draw.wide), draw.normal(*shape)]

    samples = math.prod(shape[1:])
    work = samples * 2**draw.rank * (channels + 16) + 4 * math.prod(sides) * total
    sizes = (
        f"{_shape(sides)}, window {_shape(taps)}, stride {stride}, {groups} groups of {channels}"
    )
    strides = (stride,) * draw.rank
    if not is_conv:
        op = functools.partial(jd.deform_aggregate, strides=strides)
        return draw.call("aggregate", sizes, work, op, operands)
    kernel_size = math.prod(taps) * total * features // feature_groups
    return draw.call(
        "conv",
        f"{sizes}, to {features} in {feature_groups} groups",
        work + samples * channels * features / feature_groups / 4 + 4 * kernel_size,
        functools.partial(jd.deform_conv, strides=strides, feature_group_count=feature_groups),
        operands,
    )


def quadtree(draw: Draw, is_score: bool) -> Call:
    parents, keys, samples = draw.size(10, 20_000), draw.size(16, 100_000), draw.size(1, 128)
    siblings, heads, channels = (
        draw.one_of(4, 4, draw.size(1, 9)),
        draw.size(1, 16),
        draw.channels(),
    )
    extra = () if is_score or draw.one_of(True, False) else (siblings,)

    def operands() -> list[np.ndarray]:
        axes = (heads, channels) if is_score else (samples, heads)
        return [
            draw.normal(draw.batch, parents, siblings, *axes),
            draw.normal(draw.batch, keys, heads, channels),
            draw.rng.integers(0, keys, (draw.batch, parents, *extra, samples, heads), np.int32),
        ]

    return draw.call(
        "quadtree score" if is_score else f"quadtree aggregate{', own indices' * bool(extra)}",
        f"{parents} parents of {siblings}, {samples} of {keys} keys, {heads} heads of {channels}",
        heads * (parents * siblings * samples * (channels + 16) + 4 * keys * channels),
        jd.quadtree_score if is_score else jd.quadtree_aggregate,
        operands,
    )


def prelu(draw: Draw) -> Call:
    sides, channels = draw.sides(1 << 18), draw.one_of(draw.channels(), draw.size(1, 2048))
    axis, slopes = draw.one_of(1, -1), draw.one_of(channels, channels, channels, 1)
    shape = (channels, *sides) if axis == 1 else (*sides, channels)
    return draw.call(
        "prelu",
        f"{_shape(shape)}, axis {axis}, {slopes} slopes",
        8 * math.prod(shape),
        functools.partial(jd.prelu, axis=axis),
        lambda: [draw.normal(draw.batch, *shape), draw.normal(slopes)],
    )


OPS: list[Callable[[Draw], Call]] = [
    *(functools.partial(attention, rule=rule) for rule in ("bilinear", "discrete", "geometric")),
    *(functools.partial(sample, name=name) for name in ("sample", "splat", "local_correlation")),
    roi_align,
    *(functools.partial(window, is_conv=flag) for flag in (True, True, False)),
    *(functools.partial(quadtree, is_score=flag) for flag in (True, False)),
    prelu,
]


def call(seed: int) -> Call:
    """Draws a call that takes the kernels about 0.2 to 10 ms. Seeds cycle through the ops."""
    rng = np.random.default_rng(seed)
    while not 2e6 < (drawn := OPS[seed % len(OPS)](Draw(rng))).work < 3e7:
        pass
    return drawn
