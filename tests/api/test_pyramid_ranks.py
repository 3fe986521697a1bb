"""The pyramid helpers on sequences and volumes."""

import math

import jax
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform import pyramid
from tests.support.cases import Draw
from tests.support.harness import assert_close

pytestmark = pytest.mark.parametrize("shapes", [((9,), (4,)), ((3, 4, 5), (2, 1, 3))], ids=str)


def test_flatten_and_back(shapes):
    levels = [Draw(0, (2,)).normal(*sides, 6) for sides in shapes]
    flat, found = pyramid.flatten(levels, spatial_axes=len(shapes[0]))
    assert found == shapes
    np.testing.assert_array_equal(flat, np.concatenate([x.reshape(2, -1, 6) for x in levels], 1))
    jax.tree.map(np.testing.assert_array_equal, pyramid.unflatten(flat, shapes), levels)


def test_valid_ratios(shapes):
    filled = np.maximum(np.array(shapes) - 1, 1)
    masks = [np.ones((2, *sides), bool) for sides in shapes]
    for mask, sides in zip(masks, filled, strict=True):
        mask[1] = False
        mask[1][tuple(map(slice, sides))] = True
    expected = np.stack([np.ones(filled.shape), filled / shapes])[..., ::-1]
    assert_close(pyramid.valid_ratios(masks, spatial_axes=len(shapes[0])), expected)


@pytest.mark.parametrize("traced", [False, True])
def test_reference_points(shapes, traced):
    table, keys = np.array(shapes), sum(map(math.prod, shapes))
    ratios = np.random.default_rng(0).uniform(0.5, 1, table.shape).astype(np.float32)
    expected = [
        ((np.array(pixel) + 0.5) / sides)[::-1] / ratio * ratios
        for sides, ratio in zip(shapes, ratios, strict=True)
        for pixel in np.ndindex(sides)
    ]

    def build(traced_table):
        return pyramid.reference_points(traced_table if traced else table, ratios, num_keys=keys)

    assert_close(jax.jit(build)(table), np.array(expected))


def test_an_offset_of_one_along_x_reads_the_next_key(shapes):
    sides, rank = shapes[0], len(shapes[0])
    image = Draw(0, ()).normal(*sides, 1, 4)
    value, keys = image.reshape(-1, 1, 4), math.prod(sides)
    offsets = np.broadcast_to(np.eye(rank, dtype=np.float32)[0], (keys, 1, 1, 1, rank))

    def attend(value):
        locations = pyramid.sampling_locations(pyramid.reference_points([sides]), offsets, [sides])
        return jd.deform_attention(value, [sides], locations, np.ones_like(offsets[..., 0]))

    expected = np.concatenate([image[..., 1:, :, :], 0 * image[..., :1, :, :]], -3)
    assert_close(jax.jit(attend)(value), expected.reshape(value.shape))
