"""Times calls from Python to a running server, and writes CSV to stdout.

One caller walks the layers with random rows, as `expertctl load --walk --tokens=T` does, so the
difference from that command's p50 is what Python costs. Tensors are BF16 and arrays FP16, which is
as large. A call on a CUDA tensor is timed until its result is on the GPU.
"""

import argparse
import itertools
import random
import statistics
import time
from typing import Any

import expertd
import torch

DISTINCT_ROWS = 1024


def rows_of(kind: str, count: int, width: int) -> Any:
    rows = torch.randn(count, width)
    return rows.half().numpy() if kind == "numpy" else rows.to(kind, torch.bfloat16)


def time_calls(client: expertd.Client, kind: str, tokens: int, seconds: float) -> list[float]:
    """Each call's seconds, after a warm-up of a fifth as long."""
    info = client.describe()
    rows = rows_of(kind, DISTINCT_ROWS + tokens, info.hidden_size)
    inputs = [rows[first : first + tokens] for first in range(DISTINCT_ROWS)]
    stream = torch.cuda.current_stream() if kind == "cuda" else None
    times: list[float] = []
    start = time.perf_counter() + seconds / 5
    for layer in itertools.cycle(info.layers):
        x = random.choice(inputs)
        router_input = x if info.needs_router_input else None
        before = time.perf_counter()
        client.forward(layer, x, router_input=router_input)
        if stream is not None:
            stream.synchronize()
        after = time.perf_counter()
        if after > start:
            times.append(after - before)
        if after > start + seconds:
            break
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:50051")
    parser.add_argument("--tokens", default="1,8,64,512,4096")
    parser.add_argument("--kinds", default="numpy,cpu" + ",cuda" * torch.cuda.is_available())
    parser.add_argument("--seconds", type=float, default=1, help="for each row")
    flags = parser.parse_args()
    client = expertd.Client(flags.target)
    print("kind,tokens,calls,p50_us")
    for tokens, kind in itertools.product(flags.tokens.split(","), flags.kinds.split(",")):
        times = time_calls(client, kind, int(tokens), flags.seconds)
        print(f"{kind},{tokens},{len(times)},{statistics.median(times) * 1e6:.1f}", flush=True)


if __name__ == "__main__":
    main()
