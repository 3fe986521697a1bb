"""Exported programs hold the native calls as they were made, and must keep working.

`calls.txt` lists each op's calls. If one has to change, give the new form a new version in
its target's name, keep the old handler, and add the new lines: remove none.
"""

import itertools
import os
from pathlib import Path
from unittest import mock

import numpy as np

from jaxdeform._core.backends import BACKENDS, Backend
from tests.support import calls
from tests.support.cases import OPS, SAMPLERS, attention

RELEASED = Path(__file__).with_name("calls.txt")
OTHER_RANKS = [SAMPLERS[name] for name in ("attention_3d", "conv_1d", "sample_3d")]


def current_signatures():
    def blanks(call):
        return [np.zeros(x.shape, x.dtype) for x in call.results.values()]

    def signatures(build, is_gpu, scatter):
        with mock.patch.dict(os.environ, JAXDEFORM_GPU_SCATTER=scatter.removeprefix("sorted")):
            options = {"backend": Backend(None, is_gpu), "deterministic": scatter == "sorted"}
            return [call.signature() for call in calls.record(build(), blanks, **options)]

    builds = [*OPS.values(), lambda: attention(traced=True), *OTHER_RANKS]
    forms = [(False, ""), (True, ""), (True, "sorted")]
    pairs = [
        *itertools.product(builds, forms),
        *((attention, (True, x)) for x in ("merged", "sparse")),
    ]
    tangents = {
        call.signature()
        for build, is_gpu in itertools.product(builds, (False, True))
        for call in calls.record(build(), blanks, backend=Backend(None, is_gpu), tangent=True)
    }
    return tangents.union(*(signatures(build, *form) for build, form in pairs))


def test_calls_are_made_as_they_were_released():
    assert not current_signatures() - set(RELEASED.read_text().splitlines())


def test_released_targets_are_still_registered():
    released = {line.partition("(")[0] for line in RELEASED.read_text().splitlines()}
    for backend in filter(lambda candidate: candidate.module, BACKENDS.values()):
        targets = {name for name in released if ("_gpu_" in name) == backend.is_gpu}
        assert targets and targets <= dict(backend.targets()).keys()
