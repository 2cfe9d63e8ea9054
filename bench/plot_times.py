"""Plots time against tokens, from the CSV files of expertd_bench and peers.py."""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("times", "peers", "image"):
        parser.add_argument(name, type=Path)
    flags = parser.parse_args()
    times, peers = read_rows(flags.times), read_rows(flags.peers)
    lines = [(times, "us", "expertd", "o-"), (times, "floor_us", "floor", "k:")]
    for peer in dict.fromkeys(row["peer"] for row in peers):
        lines.append(([row for row in peers if row["peer"] == peer], "us", peer, "s--"))

    presets = list(dict.fromkeys(row["preset"] for row in times))
    figure = Figure(figsize=(3 * len(presets), 4), layout="constrained")
    panels = figure.subplots(1, len(presets), sharey=True, squeeze=False)[0]
    for preset, panel in zip(presets, panels, strict=True):
        for rows, column, label, style in lines:
            own = [row for row in rows if row["preset"] == preset and row[column]]
            tokens = [int(row["tokens"]) for row in own]
            panel.loglog(tokens, [float(row[column]) for row in own], style, label=label, ms=3)
        panel.set(title=preset, xlabel="tokens")
    panels[0].set_ylabel("µs for one layer")
    panels[0].legend(fontsize="small")
    figure.savefig(flags.image, dpi=80)


if __name__ == "__main__":
    main()
