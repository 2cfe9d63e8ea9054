"""Plots goodput against load, from the CSV files of overload.py."""

import argparse
import collections
import csv
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    flags = parser.parse_args()
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    panel = figure.subplots()
    for table in flags.tables:
        rows = list(csv.DictReader(table.read_text().splitlines()))
        goodput: dict[float, float] = collections.defaultdict(float)
        for row in rows:
            goodput[float(row["load"])] += float(row["goodput"])
        panel.plot(list(goodput), list(goodput.values()), "o-", label=rows[0]["server"], ms=3)
    panel.set(xlabel="load offered, in capacities", ylabel="goodput, in capacities", ylim=(0, None))
    panel.grid(alpha=0.3)
    panel.legend(fontsize="small")
    figure.savefig(flags.image, dpi=80)


if __name__ == "__main__":
    main()
