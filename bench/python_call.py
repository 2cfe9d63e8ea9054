"""Times calls from Python to a running server, and writes CSV to stdout.

One caller walks the layers with random rows, as `expertctl load --walk --tokens=T` does, so the
difference from that command's p50 is what Python costs. Tensors are BF16 and arrays FP16, which is
as large. A call on a CUDA tensor is timed until its result is on the GPU. The kind `graph`
replays such calls from a CUDA graph; give it --calls, so that the graph's launch counts for little.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import expertd
import torch

DISTINCT_ROWS = 1024


def as_kind(kind: str, tensor: torch.Tensor) -> Any:
    if kind == "numpy":
        return (tensor.half() if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return tensor.to("cuda" if kind == "graph" else kind)


def prepare_calls(
    client: expertd.Client, kind: str, tokens: int, flags: argparse.Namespace
) -> Callable[[], None]:
    """A function that makes `flags.calls` calls, and waits for their results."""
    info = client.describe()
    count = DISTINCT_ROWS + tokens
    tensors = {"hidden_states": torch.randn(count, info.hidden_size).bfloat16()}
    if flags.routes:
        weights, ids = torch.rand(count, info.num_experts).topk(info.top_k)
        tensors |= {"topk_ids": ids.int(), "topk_weights": weights}
    elif info.needs_router_input:
        tensors["router_input"] = tensors["hidden_states"]
    rows = {name: as_kind(kind, tensor) for name, tensor in tensors.items()}
    inputs = [
        {name: values[first : first + tokens] for name, values in rows.items()}
        for first in range(DISTINCT_ROWS)
    ]
    layers = itertools.cycle(info.layers)

    def call() -> None:
        for _ in range(flags.calls):
            client.forward(next(layers), **random.choice(inputs))

    if kind not in ("cuda", "graph"):
        return call
    start: Callable[[], None] = call
    if kind == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        start = graph.replay
    stream = torch.cuda.current_stream()

    def call_and_wait() -> None:
        start()
        stream.synchronize()

    return call_and_wait


def time_runs(run: Callable[[], None], seconds: float) -> list[float]:
    """Each run's seconds, after a warm-up of a fifth as long."""
    times: list[float] = []
    start = time.perf_counter() + seconds / 5
    while True:
        before = time.perf_counter()
        run()
        after = time.perf_counter()
        if after > start:
            times.append(after - before)
        if after > start + seconds:
            return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:50051")
    parser.add_argument("--tokens", default="1,8,64,512,4096")
    parser.add_argument("--kinds", default="numpy,cpu" + ",cuda" * torch.cuda.is_available())
    parser.add_argument("--seconds", type=float, default=1, help="for each row")
    parser.add_argument("--calls", type=int, default=1, help="that are timed together")
    parser.add_argument("--routes", action="store_true", help="send ids and weights, as vLLM does")
    flags = parser.parse_args()
    client = expertd.Client(flags.target)
    print("kind,tokens,calls,p50_us")
    for tokens, kind in itertools.product(flags.tokens.split(","), flags.kinds.split(",")):
        times = time_runs(prepare_calls(client, kind, int(tokens), flags), flags.seconds)
        client.check()
        median_us = statistics.median(times) / flags.calls * 1e6
        print(f"{kind},{tokens},{len(times) * flags.calls},{median_us:.1f}", flush=True)


if __name__ == "__main__":
    main()
