"""Deformable convolution and aggregation, with a window of three taps along each axis."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdeform as jd
from benchmarks import jax_peers, measure
from benchmarks.workload import (
    Contender,
    Workload,
    from_jax,
    from_torch,
    installed,
    normal,
    off_the_kinks,
)

# x, kernel, offsets and modulation with the channels first.
_TORCH_ORDERS = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 4, 5, 6, 1, 2), (0, 3, 4, 5, 1, 2))


def _operands(dtype: Any, local: bool, shape: tuple[int, ...], groups: int) -> list[np.ndarray]:
    sides = shape[1:-1]
    rng, taps = np.random.default_rng(0), (*shape[:-1], groups, *[3] * len(sides))
    offsets = 2 * normal(*taps, len(sides))
    if not local:
        pixels = np.moveaxis(np.indices(sides), 0, -1).reshape(*sides, *[1] * (len(sides) + 1), -1)
        offsets = rng.random(offsets.shape) * sides - pixels
    return [normal(*shape).astype(dtype), off_the_kinks(offsets), rng.random(taps).astype(dtype)]


def _samples(image: jax.Array, offsets: jax.Array, weights: jax.Array) -> jax.Array:
    """One group's weighted samples, `[Y, X, kh, kw, D]`."""
    u, v, i, j = jnp.indices(weights.shape, sparse=True)
    y, x = u + i - 1 + offsets[..., 0], v + j - 1 + offsets[..., 1]
    return jax_peers.interpolate(image, y, x, weights)


def _jax_conv(lean: bool) -> jax_peers.Function:
    def convolve(x: jax.Array, kernel: jax.Array, offsets: jax.Array, modulation: jax.Array) -> Any:
        groups = offsets.shape[3]
        kernels = jnp.moveaxis(
            kernel.astype(jnp.float32).reshape(3, 3, groups, -1, kernel.shape[-1]), 2, 0
        )

        def group(image: Any, offsets: Any, modulation: Any, kernel: Any) -> Any:
            return jnp.tensordot(
                _samples(image.astype(jnp.float32), offsets, modulation), kernel, 3
            )

        def example(arrays: Any) -> Any:
            image, *rest = arrays
            by_group = [
                jnp.moveaxis(a, 2, 0) for a in (image.reshape(*image.shape[:2], groups, -1), *rest)
            ]
            by_group.append(kernels)
            if not lean:
                return jax.vmap(group)(*by_group).sum(0)
            return jax.lax.map(lambda a: jax.checkpoint(group)(*a), by_group).sum(0)

        arrays = (x, offsets, modulation)
        return jax.lax.map(example, arrays) if lean else jax.vmap(example)(arrays)

    return convolve


def _torch_conv(library: str, workload: Workload) -> Contender | None:
    if not installed("torch", library) or (library == "deformops" and not measure.on_gpu()):
        return None
    if library == "deformops":
        from deformops.integrations.torchvision import deform_conv2d
    else:
        from torchvision.ops import deform_conv2d

    def convolve(x: Any, kernel: Any, offsets: Any, mask: Any) -> Any:
        return deform_conv2d(
            x, offsets.flatten(1, 4), kernel, padding=(1, 1), mask=mask.flatten(1, 3)
        )

    return from_torch(convolve, workload, _TORCH_ORDERS, _TORCH_ORDERS[0])


def _inference_operands(workload: Workload) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the kernel, which an inference engine takes as a constant, and the other inputs."""
    x, kernel, offsets, mask = (
        np.ascontiguousarray(a.astype(np.float32).transpose(order))
        for a, order in zip(workload.operands, _TORCH_ORDERS, strict=True)
    )
    feeds = {"x": x, "offset": offsets, "mask": mask}
    return kernel, {name: a.reshape(len(a), -1, *a.shape[-2:]) for name, a in feeds.items()}


def _openvino(workload: Workload) -> Contender | None:
    if measure.on_gpu() or not installed("openvino"):
        return None
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # Telemetry.
    import openvino
    from openvino import opset8

    kernel, feeds = _inference_operands(workload)
    x, offsets, mask = (opset8.parameter(a.shape, np.float32) for a in feeds.values())
    convolved = opset8.deformable_convolution(
        *(x, offsets, opset8.constant(kernel)),
        **dict.fromkeys(("strides", "pads_begin", "pads_end", "dilations"), (1, 1)),
        mask=mask,
        deformable_group=feeds["mask"].shape[1] // 9,
        bilinear_interpolation_pad=True,
    )
    # By default OpenVINO computes in bfloat16 if the processor has it, and skips hyper-threads.
    options = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    model = openvino.Model(convolved, [x, offsets, mask])
    request = openvino.compile_model(model, "CPU", options).create_infer_request()
    inputs = list(feeds.values())
    return Contender(
        lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple(),
        None,
        lambda y: [y[0].transpose(0, 2, 3, 1)],
    )


def _onnxruntime(workload: Workload) -> Contender | None:
    if measure.on_gpu() or not installed("onnx", "onnxruntime"):
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    kernel, feeds = _inference_operands(workload)
    groups = feeds["mask"].shape[1] // 9
    inputs = ["x", "kernel", "offset", "", "mask"]
    graph = helper.make_graph(
        [helper.make_node("DeformConv", inputs, ["y"], pads=[1] * 4, offset_group=groups)],
        "conv",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(kernel, "kernel")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return Contender(lambda: session.run(None, feeds), None, lambda y: [y[0].transpose(0, 2, 3, 1)])


def _ordinary(x: jax.Array, kernel: jax.Array) -> jax.Array:
    axes = "DHW"[: x.ndim - 2]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return jax.lax.conv_general_dilated(
        x, kernel, [1] * len(axes), "SAME", dimension_numbers=numbers
    )


def conv(dtype: Any, local: bool, *, shape: tuple[int, ...], groups: int) -> Workload:
    x, offsets, modulation = _operands(dtype, local, shape, groups)
    channels, rank = shape[-1], len(shape) - 2
    kernel = (normal(*[3] * rank, channels, channels) / (3**rank * channels) ** 0.5).astype(dtype)
    return Workload(
        jd.deform_conv,
        (x, kernel, offsets, modulation),
        3**rank * x.size * (channels + 2**rank),
        {
            **jax_peers.plain_and_lean(_jax_conv),
            "torchvision": functools.partial(_torch_conv, "torchvision"),
            "deformops": functools.partial(_torch_conv, "deformops"),
            "onnxruntime": _onnxruntime,
            "OpenVINO": _openvino,
        }
        if rank == 2
        else {},
        {
            "ordinary convolution": lambda _: from_jax(
                _ordinary, Workload(_ordinary, (x, kernel), 0, {})
            )
        },
    )


def _jax_aggregate(lean: bool) -> jax_peers.Function:
    by_group = jax_peers.over_heads(lambda *args: _samples(*args).sum((2, 3)), (2, 2, 2), 2, lean)
    return lambda x, offsets, weights: by_group(
        x.reshape(*offsets.shape[:4], -1), offsets, weights
    ).reshape(x.shape)


def aggregate(dtype: Any, local: bool) -> Workload:
    operands = _operands(dtype, local, (8, 56, 56, 64), 4)
    peers = jax_peers.plain_and_lean(_jax_aggregate)
    return Workload(jd.deform_aggregate, operands, 36 * operands[0].size, peers)
