"""Plots where the ops sample, and what a detector found, over an image, with Matplotlib.

Each function takes one example's arrays and an image: an array `[Y, X]` or `[Y, X, 3]`, or a PIL
image. For the ops it may have any resolution that spans the feature map. A function draws on `ax`,
or on a new figure, and returns the axes, whose coordinates are the image's pixels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core.checks import Checks, Pair
from jaxdeform._core.extras import needing
from jaxdeform._core.settings import Settings
from jaxdeform._ops.quadtree_attention import Quadtree, Variant, check_pyramids, check_top_k
from jaxdeform._sampling.windows import Padding, Window

with needing("plot", "jaxdeform.plot"):
    from matplotlib import patheffects, pyplot
    from matplotlib.axes import Axes
    from matplotlib.patches import Rectangle

    from jaxdeform._core.pictures import from_pil  # Matplotlib installs Pillow.

__all__ = ["boxes", "kernel_taps", "quadtree_regions", "sampling_points"]

# These stand out against a dimmed photograph, and are distinct with red-green colour blindness.
_LEVEL_COLORS = ("#00e5ff", "#ffee00", "#ff5cf4", "#ffffff")


class _Canvas:
    """Draws over an image in normalised (x, y): 0 and 1 are the image's outer edges."""

    def __init__(self, check: Checks, image: Any, ax: Axes | None, name: str = "image") -> None:
        image = np.asarray(from_pil(check, name, image))
        if image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            check.fail(name, "have shape [Y, X], [Y, X, 3] or [Y, X, 4]", image.shape)
        self.ax = ax or pyplot.subplots()[1]
        self.size = np.array(image.shape[1::-1])
        self.ax.imshow(image if image.dtype.kind in "iub" else image.astype(float), cmap="gray")
        self.ax.set_axis_off()
        self.ax.autoscale(False)

    def dim(self) -> None:
        veil = np.array([[[0, 0, 0, 0.55]]])
        self.ax.imshow(veil, extent=self.ax.images[-1].get_extent())

    def pixels(self, xy: Any) -> np.ndarray:
        return np.asarray(xy, float) * self.size - 0.5

    def dots(self, xy: np.ndarray, strength: np.ndarray, **style: Any) -> None:
        """`strength`, from 0 to 1, sets each dot's area."""
        x, y = self.pixels(xy).reshape(-1, 2).T
        self.ax.scatter(x, y, 6 + 90 * strength.ravel(), edgecolors="white", lw=0.6, **style)

    def query(self, xy: Any) -> None:
        x, y = self.pixels(xy)
        self.ax.scatter(x, y, 130, "white", marker="P", edgecolors="black", zorder=3)


def _strengths(weights: Any) -> np.ndarray:
    magnitudes = np.nan_to_num(np.abs(np.asarray(weights, float)))
    return magnitudes / (magnitudes.max(initial=0) or 1)


def _read_pixel(check: Checks, pixel: Any, size: Sequence[int]) -> Pair:
    y, x = check.pair("pixel", pixel, 0)
    if y >= size[0] or x >= size[1]:
        check.fail("pixel", f"be a (y, x) inside the {size[0]} x {size[1]} result", pixel)
    return y, x


def boxes(
    picture: Any,
    detections: Sequence[ArrayLike],
    *,
    names: Mapping[int, str] | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Outlines the objects that a detector found, each with its class and its score.

    Args:
      picture: as `detect` was given it. A PIL image is turned upright, as it is there.
      detections: one picture's `(boxes, scores, labels)`, from `detect` or `postprocess`.
      names: the name of each class, such as a model's `id2label`. By default it is the number.
    """
    check = Checks("plot.boxes")
    is_triple = isinstance(detections, Sequence) and len(detections) == 3
    if not is_triple or any(isinstance(x, tuple) for x in detections):
        expected = "be the (boxes, scores, labels) of one picture"
        check.fail("detections", expected, type(detections).__name__, TypeError)
    corners, scores, labels = map(np.asarray, detections)
    sizes: dict[str, Any] = {}
    check.shape("detections.boxes", corners, "N 4", sizes)
    check.shape("detections.scores", scores, "N", sizes)
    check.shape("detections.labels", check.integers("detections.labels", labels), "N", sizes)
    if names is None:
        names = {label: str(label) for label in labels.tolist()}
    names = names if isinstance(names, Mapping) else dict(enumerate(names))
    if unnamed := set(labels.tolist()) - set(names):
        check.fail("names", "have a name for each label", f"none for {min(unnamed)}")

    canvas = _Canvas(check, picture, ax, "picture")
    for i in np.argsort(scores):  # The most confident one is drawn last, on top.
        label = int(labels[i])
        color = f"C{label % 10}"
        # A box counts from the picture's outer corner, and the axes from the first pixel's centre.
        low, high = corners[i].astype(float).reshape(2, 2) - 0.5
        canvas.ax.add_patch(Rectangle(tuple(low), *high - low, color=color, fill=False, lw=2))
        x, y = low.clip(-0.5, canvas.size - 0.5)
        tag = {"facecolor": color, "edgecolor": "none", "pad": 1}
        text = f"{names[label]} {scores[i]:.2f}"
        canvas.ax.text(x, y, text, color="white", size=8, va="top", bbox=tag, parse_math=False)
    return canvas.ax


def sampling_points(
    image: ArrayLike,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    *,
    reference_point: ArrayLike | Sequence[float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots one query's samples in `deform_attention`. Colour shows the head, and area the weight.

    Args:
      sampling_locations: `[H, L, P, 2]` or `[H, samples, 2]`, normalised (x, y).
      attention_weights: `[H, L, P]` or `[H, samples]`.
      reference_point: a normalised (x, y) to mark.
    """
    check = Checks("plot.sampling_points")
    sizes: dict[str, Any] = {}
    locations = np.asarray(check.floats("sampling_locations", sampling_locations))
    weights = check.floats("attention_weights", attention_weights)
    layout = "H samples" if locations.ndim == 3 else "H L P"
    check.shape("sampling_locations", locations, f"{layout} 2", sizes)
    check.shape("attention_weights", weights, layout, sizes)
    if reference_point is not None:
        check.shape("reference_point", np.asarray(reference_point), "2", {})
    canvas = _Canvas(check, image, ax)
    for head, strength in enumerate(_strengths(weights)):
        canvas.dots(locations[head], strength, color=f"C{head}", label=f"head {head}")
    if reference_point is not None:
        canvas.query(reference_point)
    return canvas.ax


def kernel_taps(
    image: ArrayLike,
    offsets: ArrayLike,
    pixel: Sequence[int],
    modulation: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    dilation: int | Sequence[int] = 1,
    input_shape: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots one output pixel's taps in `deform_conv`, with lines to their undeformed positions.

    Args:
      offsets: `[Yo, Xo, G, kh, kw, 2]` as (dy, dx). Each group gets a colour.
      pixel: (y, x) in the result.
      modulation: `[Yo, Xo, G, kh, kw]`, which sets the taps' areas.
      strides, padding, dilation: as `deform_conv` takes them.
      input_shape: the (Y, X) of the convolution's input, if that is not the image's.
    """
    check = Checks("plot.kernel_taps")
    image = from_pil(check, "image", image)
    size = check.pair("input_shape", np.shape(image)[:2] if input_shape is None else input_shape)
    sizes: dict[str, Any] = {"...": (), "Y": size[0], "X": size[1], "C": 0}
    moves = np.asarray(check.floats("offsets", offsets), float)
    check.shape("offsets", moves, "Yo Xo G kh kw 2", sizes)
    grid = Window.for_offsets(check, moves, 2, sizes, strides, padding, dilation)
    modulation = np.ones(moves.shape[:-1]) if modulation is None else modulation
    weights = check.floats("modulation", modulation)
    check.shape("modulation", weights, "Yo Xo G kh kw", sizes)
    pixel = _read_pixel(check, pixel, grid.output)

    taps = np.indices(grid.shape).reshape(2, -1).T * grid.dilation
    taps = taps + np.multiply(pixel, grid.strides) - grid.padding
    regular, moved = (
        ((yx + 0.5) / size)[..., ::-1]
        for yx in (taps, taps + moves[pixel].reshape(-1, *taps.shape))
    )
    canvas = _Canvas(check, image, ax)
    x, y = canvas.pixels(regular).T
    canvas.ax.scatter(x, y, 18, "white", marker="s", edgecolors="black", lw=0.6, zorder=2.5)
    halo = [patheffects.withStroke(linewidth=2.4, foreground="white")]
    for group, strength in enumerate(_strengths(weights[pixel])):
        lines = canvas.pixels([regular, moved[group]]).transpose(2, 0, 1)
        canvas.ax.plot(*lines, f"C{group}", lw=1.2, path_effects=halo)
        canvas.dots(moved[group], strength / 2, color=f"C{group}", label=f"group {group}", zorder=3)
    return canvas.ax


def quadtree_regions(
    image: ArrayLike,
    queries: Sequence[ArrayLike],
    keys: Sequence[ArrayLike],
    top_k: int | Sequence[int],
    pixel: Sequence[int],
    *,
    head: int = 0,
    variant: Variant = "B",
    ax: Axes | None = None,
) -> Axes:
    """Outlines the keys that a query and its ancestors select in `quadtree_attention`, by level.

    Args:
      image: spans the keys' map, and is dimmed. The query is marked where it would lie on it.
      queries, keys, top_k, variant: as `quadtree_attention` takes them, with no batch axes.
      pixel: (y, x) at the finest level of queries.
      head: the head whose selection is drawn.
    """
    check = Checks("plot.quadtree_regions")
    query_maps, key_maps = check_pyramids(check, queries=queries, keys=keys)
    check.shape("queries[0]", query_maps[0], "Y X H D", {})
    check.choice("variant", variant, ("A", "B"))
    height, width, heads, _ = query_maps[-1].shape
    y, x = _read_pixel(check, pixel, (height, width))
    if check.count("head", head, 0) >= heads:
        check.fail("head", f"be below {heads}", head)
    depth = len(query_maps) - 1
    settings = Settings.resolve(check, None, False)
    tree = Quadtree(check_top_k(check, top_k, depth + 1), variant, settings)
    one_head = (
        [jnp.asarray(level[:, :, head : head + 1], jnp.float32) for level in maps]
        for maps in (query_maps, key_maps)
    )

    canvas = _Canvas(check, image, ax)
    canvas.dim()
    outline = [patheffects.withStroke(linewidth=3, foreground="black")]
    for i, level in enumerate(tree.descend(*one_head)):
        if level.selected is None:
            break
        cells = np.array(key_maps[i].shape[1::-1])
        color = _LEVEL_COLORS[i % len(_LEVEL_COLORS)]
        style: dict[str, Any] = {"color": color, "fill": False, "lw": 1.5, "path_effects": outline}
        for n, key in enumerate(np.asarray(level.selected[y >> depth - i, x >> depth - i, :, 0])):
            corner = canvas.pixels(np.array(divmod(key, cells[0]))[::-1] / cells)
            label = None if n else f"level {i}"
            canvas.ax.add_patch(
                Rectangle(tuple(corner), *canvas.size / cells, label=label, **style)
            )
    canvas.query(((x + 0.5) / width, (y + 0.5) / height))
    return canvas.ax
