"""The matcher against SciPy's, and the loss on awkward batches."""

import jax
import numpy as np
import pytest
import scipy.optimize

from jaxdeform import models
from jaxdeform.models._assignment import assign

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (2, 6, 3)).astype(np.float32)
BOXES, TARGETS = (RNG.uniform(0.1, 0.7, (2, n, 4)).astype(np.float32) for n in (6, 4))
LABELS = np.array([[2, -1, 0, 2], [-1, -1, -1, -1]])
loss_and_gradients = jax.jit(jax.value_and_grad(models.detection_loss, (0, 1)))


@pytest.mark.parametrize("shape", [(1, 1), (9, 9), (12, 40)], ids=str)
def test_the_assignment_has_the_least_cost(shape):
    costs = RNG.normal(size=(60, *shape)).astype(np.float32)
    costs[:30] = costs[:30].round()  # With many ties.
    costs += 2 * RNG.normal(size=(60, 1, shape[1]))  # All rows want the same columns.
    is_real = RNG.random(costs.shape[:2]) < 0.8
    assigned = np.asarray(jax.jit(jax.vmap(assign))(costs, is_real))
    for matrix, real, columns in zip(costs, is_real, assigned, strict=True):
        assert len(set(columns) & set(range(shape[1]))) == shape[0]
        least = matrix[real][scipy.optimize.linear_sum_assignment(matrix[real])].sum()
        assert matrix[real, columns[real]].sum() == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("filler", [0, np.nan])
def test_the_boxes_of_padding_do_not_count(filler):
    padded = np.where(LABELS[..., None] < 0, np.float32(filler), TARGETS)
    expected = loss_and_gradients(LOGITS, BOXES, LABELS, TARGETS)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    np.testing.assert_equal(
        *jax.device_get([loss_and_gradients(LOGITS, BOXES, LABELS, padded), expected])
    )


def test_a_batch_with_no_objects_pays_only_for_its_scores():
    p = 1 / (1 + np.exp(-LOGITS))
    expected = pytest.approx((-0.75 * p**2 * np.log1p(-p)).sum(), 1e-5)
    assert loss_and_gradients(LOGITS, BOXES, np.full_like(LABELS, -1), TARGETS)[0] == expected
    assert loss_and_gradients(LOGITS, BOXES, LABELS[:, :0], TARGETS[:, :0])[0] == expected


def test_bad_numbers_and_unknown_classes_give_nan_rather_than_a_hang():
    assert np.isnan(loss_and_gradients(LOGITS * np.nan, BOXES, LABELS, TARGETS)[0])
    assert np.isnan(loss_and_gradients(LOGITS, BOXES * np.inf, LABELS, TARGETS)[0])
    assert np.isnan(loss_and_gradients(LOGITS, BOXES, LABELS + (LABELS == 2), TARGETS)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOGITS, BOXES[:, :5], LABELS, TARGETS), "boxes must have shape"),
        ((LOGITS, BOXES, LABELS[:1], TARGETS), "labels must have shape"),
        ((LOGITS, BOXES, LABELS / 1, TARGETS), "labels must have an integer dtype"),
        ((LOGITS, BOXES, LABELS, TARGETS[:, :3]), "targets must have shape"),
        ((LOGITS[:, :3], BOXES[:, :3], LABELS, TARGETS), "labels must have at most one target"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"detection_loss: {message}"):
        models.detection_loss(*arguments)
