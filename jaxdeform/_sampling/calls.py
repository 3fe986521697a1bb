"""The native calls of the ops that are a sampler on the shared kernels of `kernels/sampling.h`."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxdeform._core.caller import Attribute, Caller, Typed
from jaxdeform._core.op import Buffers, Op, Types, wide_dtype
from jaxdeform._core.strategies import Scatter
from jaxdeform._sampling import atomics
from jaxdeform._sampling.flat_sort import sort_by_row

# Sorted boxes that one GPU thread sums. Longer chunks leave fewer carries, and fewer threads.
SORTED_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A sparse matrix and the rows that it multiplies, laid out as the kernels take them.

    Attributes:
      samples: of one query in one head.
      boxes, corners: a sample's entries as the reproducible scatter lists them, in boxes of so many
        corners. See `ListedEntries` in `kernels/gpu/kernels.h`.
      siblings: vectors that share a query's rows, each with its own weights.
      columns: whether each sample has a vector of its own, so that nothing is summed.
      samples_per_image: consecutive samples that read one image. 0 stands for all.
      queries_are_pixels: whether the kernels can tell which queries are neighbours.
    """

    caller: Caller
    buffers: Buffers
    attributes: Mapping[str, Attribute]
    queries: int
    samples: int
    boxes: int = 1
    corners: int = 1
    siblings: int = 1
    columns: bool = False
    samples_per_image: int = 0
    queries_are_pixels: bool = False

    def gather(self, tangents: Buffers | None = None) -> jax.Array:
        """Given `tangents` of any of "data", "coordinates" and "weights", the gather's tangent."""
        operands = {**self.buffers, **as_tangents(tangents or {})}
        output = self.caller.empty(self.buffers["data"].dtype, *self._vector_axes())
        return self.caller.call(operands, {"output": output}, **self.attributes)["output"]

    def dot(self, vectors: jax.Array, dots: Typed) -> jax.Array:
        """The dot of each entry's row with its query's vector, shaped and typed as `dots`."""
        return self._call_backward(vectors, {"weights_grad": dots})["weights_grad"]

    def gradients(
        self, cotangent: jax.Array, wanted: Types, sums: jax.Array | None = None
    ) -> Buffers:
        """Of "data", "coordinates" or "weights". A GPU can add the data's to wide `sums`."""
        results = {f"{role}_grad": x for role, x in wanted.items()}
        if "data" in wanted:
            values = _SCATTERS[self.caller.scatter](self, cotangent, results, sums)
        else:
            values = self._call_backward(cotangent, results)
        return {role: values[f"{role}_grad"] for role in wanted}

    def _vector_axes(self) -> tuple[int, ...]:
        count = self.queries * (self.samples if self.columns else self.siblings)
        return (count, *self.buffers["data"].shape[-2:])

    def _call_backward(
        self, cotangent: jax.Array, results: Types, more: Buffers | None = None, **options: int
    ) -> Buffers:
        cotangent = self.caller.merge(cotangent, *self._vector_axes())
        operands = {**self.buffers, "cotangent": cotangent, **(more or {})}
        return self.caller.call(operands, results, **self.attributes, **options)

    @property
    def _boxes_per_head(self) -> int:
        return self.queries * self.samples * self.boxes

    def _scatter_by_owners(
        self, cotangent: jax.Array, results: Types, sums: jax.Array | None
    ) -> Buffers:
        assert sums is None  # An owner starts from zeros.
        return self._call_backward(cotangent, results)

    def _scatter_by_atomics(
        self, cotangent: jax.Array, results: Types, sums: jax.Array | None
    ) -> Buffers:
        caller, data, gradient = self.caller, self.buffers["data"], results["data_grad"]
        kind = atomics.choose(
            caller, data, self._boxes_per_head * self.corners, self.queries_are_pixels
        )
        wide = jax.ShapeDtypeStruct(gradient.shape, wide_dtype(data.dtype))
        is_like_data = gradient.dtype == data.dtype and gradient.shape[:-3] == caller.batch
        if kind == "sparse" and sums is None and is_like_data:
            scratch = {"sums": wide, "touched": caller.empty(bool, *data.shape[-3:-1])}
            return self._call_backward(cotangent, {**results, **scratch})
        options = {}
        if kind == "merged" and isinstance(self.samples, int):
            options["merged_samples"] = self.samples_per_image or self.samples
        initial = {"data_grad": jnp.zeros(wide.shape, wide.dtype) if sums is None else sums}
        return self._call_backward(cotangent, {**results, "data_grad": wide}, initial, **options)

    def _scatter_in_order(
        self, cotangent: jax.Array, results: Types, sums: jax.Array | None
    ) -> Buffers:
        """Lists the entries, sorts them by row, and sums each row's in that order."""
        caller, data, count = self.caller, self.buffers["data"], self._boxes_per_head
        wide, (rows, heads, channels) = wide_dtype(data.dtype), data.shape[-3:]
        entries = {
            "keys": caller.empty(jnp.int32, heads, count),
            "targets": caller.empty(jnp.int32, heads, count, self.corners),
            "coefficients": caller.empty(wide, heads, count, self.corners * self.siblings),
        }
        others = {name: x for name, x in results.items() if name != "data_grad"}
        if sums is None and results["data_grad"].dtype != data.dtype:  # It widens only to add.
            sums = jnp.zeros(results["data_grad"].shape, wide)
        values = self._call_backward(cotangent, {**others, **entries})
        keys, order, key_bits = sort_by_row(caller, values["keys"], rows)
        slots, chunks = jax.core.min_dim(rows, count), (count + SORTED_CHUNK - 1) // SORTED_CHUNK
        scattered = dataclasses.replace(caller, handler="sorted_scatter", version=2).call(
            {
                "keys": keys,
                "order": order,
                "targets": values["targets"],
                "coefficients": values["coefficients"],
                "cotangent": caller.merge(cotangent, *self._vector_axes()),
                **({} if sums is None else {"data_grad": sums}),
            },
            {
                "data_grad": results["data_grad"] if sums is None else sums,
                "first_parts": caller.empty(wide, heads, slots, self.corners, channels),
                "carries": caller.empty(wide, heads, chunks, self.corners, channels),
                "starts": caller.empty(jnp.int32, heads, rows),
                "sources": caller.empty(jnp.int32, heads, rows, self.corners),
            },
            boxes_per_vector=self.boxes * (1 if self.columns else self.samples),
            key_bits=key_bits,
        )
        return {**values, **scattered}


_SCATTERS: dict[Scatter, Callable[[Sampling, jax.Array, Types, jax.Array | None], Buffers]] = {
    "owned": Sampling._scatter_by_owners,
    "atomic": Sampling._scatter_by_atomics,
    "sorted": Sampling._scatter_in_order,
}


class SamplingOp(Op):
    """An op whose forward pass is one gather."""

    @abc.abstractmethod
    def sampling(self, caller: Caller, buffers: Buffers) -> Sampling: ...

    def forward(self, caller: Caller, buffers: Buffers) -> jax.Array:
        return self.sampling(caller, buffers).gather()

    def backward(
        self, caller: Caller, buffers: Buffers, cotangent: jax.Array, wanted: Types
    ) -> Buffers:
        return self.sampling(caller, buffers).gradients(cotangent, wanted)

    def tangent(self, caller: Caller, buffers: Buffers, tangents: Buffers) -> jax.Array:
        return self.sampling(caller, buffers).gather(tangents)


def as_tangents(tangents: Buffers) -> Buffers:
    """Tangents by role, under their names as operands of a call."""
    return {f"{role}_tangent": x for role, x in tangents.items()}


def merge_axes(x: jax.Array, start: int, stop: int) -> jax.Array:
    """`x` with the axes from `start` up to `stop` merged into one."""
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
