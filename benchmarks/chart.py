"""Draws the README's chart from the float32 rows of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    row = r"^\| ([\w-]+) \|.*?\*\*([\d.]+)x\*\*.*?\*\*([\d.]+)x\*\*"
    rows = re.findall(row, (DOCS / "benchmarks.md").read_text(), re.MULTILINE)
    names, *ratios = zip(*rows, strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxdeform"})
    figure, ax = plt.subplots(figsize=(8, 7), layout="constrained")
    for shift, label, values in zip((-0.2, 0.2), ("forward", "both passes"), ratios, strict=True):
        bars = ax.barh(np.arange(len(names)) + shift, np.array(values, float), 0.4, label=label)
        ax.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8, linestyle=":")
    ax.set_yticks(range(len(names)), names)
    ax.set_xlabel("speed over the fastest peer's (float32, two cores of a Zen 4 or Zen 5)")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
