"""A sample that is the same at every commit never tests the rest."""

import dataclasses
import types

from tests.support import selection


@dataclasses.dataclass(frozen=True)
class Item:
    case: int
    implementation: str

    nodeid = "test_matrix[...]"

    @property
    def callspec(self):
        return types.SimpleNamespace(params={"implementation": self.implementation})

    def get_closest_marker(self, name):
        return name == "matrix"


def test_a_seed_repeats_its_sample_and_the_seeds_together_cover_everything():
    items = [Item(case, form) for case in range(48) for form in ("native", "xla")]
    samples = [selection.select(items, seed, everything=False) for seed in range(1000)]
    assert samples[0] == selection.select(items, 0, everything=False) != samples[1]
    assert {len(sample) for sample in samples} == {6 + 1}
    assert set().union(*samples) == set(items)
