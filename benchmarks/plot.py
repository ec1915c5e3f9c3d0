"""Draw time against size, from what sizes.py and link.py saved with --json."""

import argparse
import json
import re
import statistics
from pathlib import Path

import humanfriendly
import matplotlib
from matplotlib.figure import Figure

LINES = {
    "sockets": ("loopback TCP", "#888888"),
    "plain": ("messages, plain buffers", "#d9822b"),
    "registered": ("messages, registered memory", "#1f6fd0"),
    "messages": ("messages, with a link and pinning that take no time", "#2e9e5b"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=Path)
    parser.add_argument("link", type=Path)
    parser.add_argument("picture", type=Path, help="ends in .svg or .png")
    arguments = parser.parse_args()
    untimed, timed = (json.loads(path.read_text()) for path in (arguments.sizes, arguments.link))
    [gbps] = re.findall(r"(\d+) Gb/s", timed["setting"])

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, (label, color) in LINES.items():
        points = [
            (int(result["title"].split()[0]), statistics.median(result["samples"]))
            for result in untimed["results"] + timed["results"]
            if result["contender"] == name and result["title"].endswith(" bytes")
        ]
        axes.loglog(*zip(*points, strict=True), ".-", label=label, color=color)
    sizes = [64 << 3 * step for step in range(7)]
    limit = [size * 8 / int(gbps) / 1e3 for size in sizes]
    axes.loglog(sizes, limit, "k--", linewidth=1, label=f"the limit of a {gbps} Gb/s link")
    axes.set_xticks(sizes, [humanfriendly.format_size(size, binary=True) for size in sizes])
    axes.minorticks_off()
    axes.set(ylim=(0.3, None), ylabel="µs for each message of a stream")
    axes.set_title(f"On a model of a {gbps} Gb/s NIC, not on hardware. Lower is better.", size=10)
    axes.legend(frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
