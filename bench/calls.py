"""Times calls to a running server with `expertctl load`, and writes CSV to stdout.

The suite `qwen` is for a server of qwen3-30b-a3b, and `deepseek` for deepseek-v3-fp8, which gets
FP8 on the wire. Flags that this script does not know go to expertctl, such as --target and --unary.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

SIZES = [1, 8, 64, 512, 4096]
# Each case's runs: the seconds to measure, and the flags of one process, or of several between "&".
Cases = dict[str, list[tuple[float, str]]]
SUITES: dict[str, Cases] = {
    "qwen": {
        "one_caller": [(1, f"--walk --tokens={tokens}") for tokens in SIZES],
        "one_layer": [(1, "--callers=32")],
        "walking": [(4, "--callers=32 --walk --pause=200us")],
        "beside_prefill": [(2, "--walk --tokens=1 & --walk --tokens=16384")],
        "sweep": [(0.5, f"--callers={2**n}") for n in range(9)],
    },
    "deepseek": {
        "one_caller": [(1, f"--dtype=F8_E4M3 --walk --tokens={tokens}") for tokens in SIZES],
        "mixed": [(2, "--dtype=F8_E4M3 --walk --callers=16 --tokens=1,8,64,512")],
        "many_callers": [(2, "--dtype=F8_E4M3 --walk --callers=256")],
    },
}


def load(command: list[str], calls_may_fail: bool = False) -> list[dict[str, str]]:
    with tempfile.NamedTemporaryFile("r") as table:
        run = subprocess.run(
            [*command, f"--csv={table.name}"], stdout=subprocess.DEVNULL, check=False
        )
        rows = list(csv.DictReader(Path(table.name).read_text().splitlines()))
    if not (rows and calls_may_fail):
        run.check_returncode()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--name", default="expertd", help="for the column `server`")
    parser.add_argument("--cases", nargs="+", help="by default, all of the suite's")
    parser.add_argument("--expertctl", default=Path(__file__).parents[1] / "build/bin/expertctl")
    flags, others = parser.parse_known_args()
    writer = None
    for case in flags.cases or SUITES[flags.suite]:
        for seconds, options in SUITES[flags.suite][case]:
            common = [flags.expertctl, "load", f"--duration={seconds}s", *others]
            commands = [[*common, *own.split()] for own in options.split("&")]
            with ThreadPoolExecutor(len(commands)) as pool:
                tables = list(pool.map(load, commands))
            for measured in chain(*tables):
                row = {"server": flags.name, "case": case} | measured
                if writer is None:
                    writer = csv.DictWriter(sys.stdout, row, lineterminator="\n")
                    writer.writeheader()
                writer.writerow(row)


if __name__ == "__main__":
    main()
