#!/usr/bin/env python3
"""Draws speed against row width, from what `scoreboard.py --cases cases-widths.jsonl --out ROWS` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

import workloads

LINES = {"sumexp": "sumexp", "compile": "torch.compile", "eager": "PyTorch eager", "cudnn": "cuDNN"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--title", default="Softmax of 128 MB of bfloat16 on an H100")
    options = parser.parse_args()

    widths = {case.name: case.shape[-1] for case in workloads.load(Path(__file__).with_name("cases-widths.jsonl"))}
    rows = [json.loads(line) for line in options.rows.read_text().splitlines()]
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for name, label in LINES.items():
        points = [(widths[row["name"]], 100 * row["floor"] / row[name]) for row in rows if name in row]
        axes.plot(
            *zip(*points, strict=True),
            marker="o",
            markersize=4,
            linewidth=2.5 if name == "sumexp" else 1.2,
            label=label,
        )
    axes.set(xscale="log", ylim=(0, 105), xlabel="row width", ylabel="% of a copy's speed", title=options.title)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(LINES), frameon=False)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
