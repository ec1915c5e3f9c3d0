"""Draw what a benchmark saved with --json: a panel for each test, bars at the medians."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = {"qp": "aiordma QP", "messages": "aiordma.messages", "rpc": "aiordma.rpc"}
PEERS = {
    "ibv_rc_pingpong": "ibv_rc_pingpong -e (C)",
    "perftest": "perftest (C)",
    "perftest-chained": "perftest, chained (C)",
    "ucxx": "UCXX",
    "pyverbs": "pyverbs + asyncio",
    "tcp": "TCP streams",
    "grpc": "grpc.aio",
    "future": "a bare future",
}


def draw(axes: Axes, results: list[dict[str, Any]]) -> None:
    results.sort(key=lambda result: statistics.median(result["samples"]))
    for result in results:
        name, samples = result["contender"], result["samples"]
        median, high = statistics.median(samples), max(samples)
        bar = axes.barh(
            (OURS | PEERS).get(name, name),
            median,
            xerr=[[median - min(samples)], [high - median]],
            color="#b4b9c0" if name in PEERS else "#1f6fd0",
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(bar, [f"{median:,.0f}" if median >= 100 else f"{median:.3g}"], padding=4)
    title, unit = results[0]["title"], results[0]["unit"]
    axes.set_title(f"{title} ({unit})" if unit else title, loc="left", fontweight="bold", size=10)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="ends in .svg or .png")
    parser.add_argument("--only", metavar="TESTS", help="with commas between")
    arguments = parser.parse_args()
    saved = json.loads(arguments.json.read_text())
    panels: dict[str, list[dict[str, Any]]] = {}
    for result in saved["results"]:
        is_wanted = not arguments.only or result["test"] in arguments.only.split(",")
        if is_wanted and result["samples"]:
            panels.setdefault(result["test"], []).append(result)
    if not panels:
        parser.error("there are no samples to draw")
    heights = [len(results) for results in panels.values()]
    figure = Figure(
        figsize=(8, 0.6 + 0.26 * sum(heights) + 0.4 * len(heights)), layout="constrained"
    )
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, results in zip(grid.flat, panels.values(), strict=True):
        draw(axes, results)
    figure.supxlabel(f"Medians, with min to max. Shorter is better.\n{saved['setting']}", size=8)
    figure.savefig(arguments.picture, dpi=150)


if __name__ == "__main__":
    main()
