"""The DeformConv cases of ONNX's own conformance suite."""

import warnings

import onnx
import pytest
from onnx.backend.test.case import node

from jaxdeform import compat
from tests.support.harness import assert_close


@pytest.fixture(scope="module")
def conformance_cases():
    with warnings.catch_warnings(action="ignore"):  # It builds other ops' cases too.
        return node.collect_testcases("DeformConv")


def test_deform_conv(conformance_cases, implementation):
    assert len(conformance_cases) >= 4
    for case in conformance_cases:
        (op,) = case.model.graph.node
        attributes = {field.name: onnx.helper.get_attribute_value(field) for field in op.attribute}
        top, left, bottom, right = attributes.get("pads", [0] * 4)
        (((x, weight, offset, *optional), (expected,)),) = case.data_sets
        result = compat.deform_conv2d(
            x,
            offset,
            weight,
            **dict(zip(("bias", "mask"), optional, strict=False)),
            stride=attributes.get("strides", 1),
            padding=((top, bottom), (left, right)),
            dilation=attributes.get("dilations", 1),
            implementation=implementation,
        )
        assert_close(result, expected, label=case.name)
