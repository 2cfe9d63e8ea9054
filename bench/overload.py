"""Measures goodput against load on a running server, and writes CSV to stdout.

Each size has callers of its own, which offer an equal part of the tokens. The capacity is the
highest rate of that mix that closed loops reach with no deadline to keep. Flags that this script
does not know go to expertctl, such as --target and --walk.
"""

import argparse
import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from calls import load

CLOSED_LOOP_CALLERS = [4, 16, 64]


def capacity_of(command: list[str], sizes: list[int]) -> float:
    """In tokens a second. Each size alone gives its cost for a token, and those are averaged."""
    costs = []
    for size in sizes:
        runs = [load([*command, f"--tokens={size}", f"--callers={n}"]) for n in CLOSED_LOOP_CALLERS]
        costs.append(1 / max(float(rows[0]["tokens_per_s"]) for rows in runs))
    return len(costs) / sum(costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--name", default="expertd", help="for the column `server`")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 200, 1000])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 1, 1.3, 2, 3, 4])
    parser.add_argument("--timeout", default="500ms")
    parser.add_argument("--callers", type=int, default=4, help="for each size")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--capacity", type=float, help="in tokens a second, if it is known")
    parser.add_argument("--expertctl", default=Path(__file__).parents[1] / "build/bin/expertctl")
    flags, others = parser.parse_known_args()
    command = [flags.expertctl, "load", *others]
    capacity = flags.capacity or capacity_of(
        [*command, f"--duration={flags.seconds / 2}s"], flags.tokens
    )
    command += [f"--duration={flags.seconds}s", f"--timeout={flags.timeout}"]
    command += [f"--callers={flags.callers}"]

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["server", "capacity", "load", "tokens", "goodput", "p50_us"])
    for offered in flags.loads:
        each = offered * capacity / len(flags.tokens)
        commands = [[*command, f"--tokens={n}", f"--rate={each / n}"] for n in flags.tokens]
        with ThreadPoolExecutor(len(commands)) as pool:
            tables = list(pool.map(lambda each: load(each, calls_may_fail=True), commands))
        for (row,) in tables:
            goodput = round(float(row["tokens_per_s"]) / capacity, 3)
            writer.writerow(
                [flags.name, round(capacity), offered, row["tokens"], goodput, row["p50_us"]]
            )
        sys.stdout.flush()


if __name__ == "__main__":
    main()
