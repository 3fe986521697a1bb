"""Which cases of the parametrised tests a run takes. The sample changes with each commit."""

import collections
import random
import subprocess
from pathlib import Path


def commit_seed():
    """Outside a git checkout, as in an sdist, it is "0"."""
    if not (Path(__file__).parents[2] / ".git").exists():
        return "0"
    command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=7", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "0"


def _is_twin(item):
    return hasattr(item, "callspec") and item.callspec.params.get("implementation") == "xla"


def _one_in(item, everything):
    """How many of a test's cases there are for each that runs."""
    twins = 6 if _is_twin(item) else 1  # Compiling those takes most of the time.
    if item.get_closest_marker("matrix") or item.get_closest_marker("slow"):
        return 8 * twins
    return max(twins, 3 if everything else 1)


def select(items, seed, *, everything):
    """The items to keep. Every test but a slow one keeps at least one of its native cases."""
    groups, kept = collections.defaultdict(list), set()
    for item in items:
        groups[item.nodeid.partition("[")[0], _is_twin(item)].append(item)
    for (test, is_twin), group in groups.items():
        rng = random.Random(f"{seed} {test} {is_twin}")
        count = int(len(group) / _one_in(group[0], everything) + rng.random())
        is_optional = is_twin or group[0].get_closest_marker("slow")
        kept.update(rng.sample(group, count if is_optional else max(count, 1)))
    return kept
