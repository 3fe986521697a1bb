"""A whole training step of Deformable DETR: ResNet-50, transformer, matching, loss and update.

Each contender runs in a separate process, so that it cannot reuse another's memory.
"""

import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from benchmarks import measure
from benchmarks.workload import installed, normal

IMAGE, LABELS, OBJECTS, RATE, REPEATS = (512, 672), 91, 8, 1e-6, 3

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
Step = Callable[[], float]  # Runs one step, and returns the loss before the update.


def _batch(image: tuple[int, int]) -> Batch:
    rng = np.random.default_rng(0)
    boxes = rng.uniform(0.2, 0.6, (1, OBJECTS, 4)).astype(np.float32)
    return normal(1, *image, 3), rng.integers(0, LABELS, (1, OBJECTS)), boxes


def _save(folder: str) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    backbone = {"model_type": "resnet", "out_indices": [2, 3, 4]}
    config = transformers.DeformableDetrConfig.from_dict(
        {"backbone_config": backbone, "num_labels": LABELS, "auxiliary_loss": True, "dropout": 0.0}
    )
    transformers.DeformableDetrForObjectDetection(config).save_pretrained(folder)


def _transformers_step(folder: str, batch: Batch) -> Step:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device = "cuda" if measure.on_gpu() else "cpu"
    model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    model.to(device).requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    images, labels, boxes = (torch.tensor(x, device=device) for x in batch)
    images = images.permute(0, 3, 1, 2).contiguous()

    def step() -> float:
        loss = model(images, labels=[{"class_labels": labels[0], "boxes": boxes[0]}]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()  # So that the gradients count as working memory, as in JAX.
        return loss.item()

    return step


def _jax_step(folder: str, batch: Batch, implementation: str) -> tuple[Step, int]:
    """The step, and the working memory that XLA plans for it."""
    from flax import nnx

    from examples.deformable_detr import from_pretrained
    from examples.detection_loss import detection_loss

    model = from_pretrained(folder)
    # In transformers the backbone's norms are buffers, so freeze them here too.
    norms = {path for path, node in nnx.iter_modules(model) if isinstance(node, nnx.BatchNorm)}
    graph, state = nnx.split(model)
    frozen, trained = nnx.split_state(state, lambda path, _: path[:-1] in norms, ...)
    del model, state

    def update(trained: nnx.State, frozen: nnx.State, batch: Batch) -> tuple[nnx.State, jax.Array]:
        def loss(trained: nnx.State) -> jax.Array:
            images, labels, boxes = map(jax.numpy.asarray, batch)
            found = nnx.merge(graph, frozen, trained)(images)
            return detection_loss(found.logits, found.boxes, labels, boxes)

        value, gradients = jax.value_and_grad(loss)(trained)
        return jax.tree.map(lambda x, dx: x - RATE * dx, trained, gradients), value

    batch = jax.device_put(batch)
    with jd.use_implementation("native" if implementation == "native" else "xla"):
        compiled = jax.jit(update, donate_argnums=0).lower(trained, frozen, batch).compile()

    def step() -> float:
        nonlocal trained
        trained, value = jax.block_until_ready(compiled(trained, frozen, batch))
        return float(value)

    plan: Any = compiled.memory_analysis()
    return step, plan.temp_size_in_bytes


def _run(name: str, folder: str, image: tuple[int, int]) -> tuple[list[float], float, float]:
    """Returns the first two losses, the median step time in ms, and the working memory in MiB."""
    batch = _batch(image)
    if name == "transformers":
        step, planned_bytes = _transformers_step(folder, batch), None
    else:
        step, planned_bytes = _jax_step(folder, batch, name)
    losses, times = [step()], []
    for _ in range(REPEATS):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    mebibytes = measure.working_mebibytes(lambda: np.float32(step()), planned_bytes)
    return losses[:2], 1e3 * statistics.median(times), mebibytes


def report(image: tuple[int, int] = IMAGE) -> Iterator[str]:
    if not installed("torch", "transformers"):
        yield "The detector's step needs torch and transformers, which write its checkpoint."
        return
    processes = concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    )
    with processes, tempfile.TemporaryDirectory() as folder:
        processes.submit(_save, folder).result()
        results = {
            name: processes.submit(_run, name, folder, image).result()
            for name in ("native", "xla", "transformers")
        }
    yield "| training step of Deformable DETR | ms | over native | working MiB |"
    yield "|---|--:|--:|--:|"
    for name, (losses, milliseconds, mebibytes) in results.items():
        np.testing.assert_allclose(losses, results["native"][0], rtol=1e-2, err_msg=name)
        ratio = milliseconds / results["native"][1]
        yield f"| {name} | {milliseconds:.0f} | {ratio:.2f} | {mebibytes:.0f} |"
