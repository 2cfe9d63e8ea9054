"""Plots latency against throughput, from the case `sweep` in the CSV files of calls.py."""

import argparse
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
    for number, table in enumerate(flags.tables):
        rows = [r for r in csv.DictReader(table.read_text().splitlines()) if r["case"] == "sweep"]
        rates = [float(row["tokens_per_s"]) for row in rows]
        for quantile, style in (("p50", "o-"), ("p99", ":")):
            times = [float(row[f"{quantile}_us"]) for row in rows]
            label = f"{rows[0]['server']}, {quantile}"
            panel.loglog(rates, times, style, color=f"C{number}", label=label, ms=3)
        for row, rate in zip(rows, rates, strict=True):
            point = (rate, float(row["p50_us"]))
            panel.annotate(row["callers"], point, (5, -9), textcoords="offset points", size=8)
    panel.set(xlabel="tokens a second", ylabel="round trip, µs")
    panel.set_title("Callers of 8 tokens on one layer; each point gives their number", size=10)
    panel.legend(fontsize="small")
    figure.savefig(flags.image, dpi=80)


if __name__ == "__main__":
    main()
