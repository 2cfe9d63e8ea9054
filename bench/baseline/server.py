"""The server that expertd is compared with: grpcio, and vLLM's fused_moe under CUDA graphs.

A pool of threads answers unary calls, which take turns on the GPU. The weights are random. It
serves Describe, health, and Forward from BF16 or F8_E4M3 to BF16 with the layer's own router.
compute_seconds includes the copies between pinned memory and the device.

From the repository's root:

    pip install vllm==0.20.2 grpcio grpcio-health-checking
    mkdir -p build/stubs
    protoc -Iproto --python_out=build/stubs expertd/v1/expertd.proto
    PYTHONPATH=build/stubs python bench/baseline/server.py --preset qwen3-30b-a3b

Large calls take about half as long if glibc keeps freed memory. Time the server with and without:

    MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967296
"""

import argparse
import bisect
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import torch
from expertd.v1 import expertd_pb2 as pb
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from moe import BLOCK, PRESETS, Layer, add_model_flags

SERVICE = "expertd.v1.Experts"
MAX_MESSAGE_BYTES = 256 << 20
# The token counts that have graphs: 1, 2, 3, 4, 6, 8, 12, ..., 16384.
BUCKETS = sorted([2**n for n in range(15)] + [3 * 2**n for n in range(13)])
MAX_TOKENS = BUCKETS[-1]
INVALID = grpc.StatusCode.INVALID_ARGUMENT


class Staging:
    """Rows of pinned memory, as a tensor for the GPU and as bytes for gRPC."""

    def __init__(self, columns: int, dtype: torch.dtype) -> None:
        self.tensor = torch.zeros(MAX_TOKENS, columns, dtype=dtype, pin_memory=True)
        self._row_bytes = columns * dtype.itemsize
        self._array = self.tensor.view(torch.uint8).numpy().reshape(-1)
        self._view = self._array.data

    def write(self, data: bytes, first: int, tokens: int, bucket: int) -> None:
        row = self._row_bytes
        self._view[: tokens * row] = memoryview(data)[first * row : (first + tokens) * row]
        if tokens < bucket:  # Equal rows choose the same experts, so padding reads few weights.
            self._array[tokens * row : bucket * row] = 0

    def read(self, tokens: int) -> bytes:
        return bytes(self._view[: tokens * self._row_bytes])


class Engine:
    """The staging buffers and the graphs. One thread at a time may call it."""

    def __init__(self, layers: list[Layer]) -> None:
        hidden = layers[0].preset.hidden_size
        self._bf16 = Staging(hidden, torch.bfloat16)
        self._fp8 = Staging(hidden, torch.float8_e4m3fn)
        self._scales = Staging(hidden // BLOCK, torch.float32)
        self._output = Staging(hidden, torch.bfloat16)
        self._x = torch.randn(MAX_TOKENS, hidden, dtype=torch.bfloat16, device="cuda")
        self._stream = torch.cuda.default_stream()
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            for bucket in reversed(BUCKETS):  # Triton cannot compile during a capture.
                layers[0](self._x[:bucket])
            self._bf16_graphs = self._capture(self._upload_bf16)
            self._fp8_graphs = self._capture(self._upload_fp8)
            self._layer_graphs = [self._capture(partial(self._compute, layer)) for layer in layers]
        torch.cuda.synchronize()
        for graphs in (self._bf16_graphs, self._fp8_graphs, *self._layer_graphs):
            for bucket, graph in graphs.items():
                if bucket <= 512:  # A first replay is slower, by enough to show in a small call.
                    graph.replay()
        self._stream.synchronize()

    def run(self, layer: int, data: bytes, scales: bytes, tokens: int) -> tuple[bytes, float]:
        """The output, and the seconds spent on the device. With `scales`, `data` is in FP8."""
        pieces, seconds = [], 0.0
        for first in range(0, tokens, MAX_TOKENS):
            count = min(tokens - first, MAX_TOKENS)
            bucket = BUCKETS[bisect.bisect_left(BUCKETS, count)]
            if scales:
                self._fp8.write(data, first, count, bucket)
                self._scales.write(scales, first, count, bucket)
            else:
                self._bf16.write(data, first, count, bucket)
            start = time.perf_counter()
            (self._fp8_graphs if scales else self._bf16_graphs)[bucket].replay()
            self._layer_graphs[layer][bucket].replay()
            self._stream.synchronize()
            seconds += time.perf_counter() - start
            pieces.append(self._output.read(count))
        return b"".join(pieces), seconds

    def _capture(self, work: Callable[[int], None]) -> dict[int, torch.cuda.CUDAGraph]:
        graphs = {}
        for bucket in reversed(BUCKETS):  # The smaller reuse the memory of the larger.
            # torch.cuda.graph would empty the allocator's cache each time, which is slow.
            graph = graphs[bucket] = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)
            work(bucket)
            graph.capture_end()
        return graphs

    def _upload_bf16(self, tokens: int) -> None:
        self._x[:tokens].copy_(self._bf16.tensor[:tokens], non_blocking=True)

    def _upload_fp8(self, tokens: int) -> None:
        self._x[:tokens].copy_(self._fp8.tensor[:tokens].cuda(non_blocking=True))
        scales = self._scales.tensor[:tokens].cuda(non_blocking=True)
        self._x[:tokens].view(tokens, -1, BLOCK).mul_(scales[..., None])

    def _compute(self, layer: Layer, tokens: int) -> None:
        self._output.tensor[:tokens].copy_(layer(self._x[:tokens]), non_blocking=True)


class Experts:
    def __init__(self, name: str, num_layers: int) -> None:
        preset = PRESETS[name]
        torch.manual_seed(0)
        # The graphs hold only the addresses of the weights.
        self._layers = [Layer(preset) for _ in range(num_layers)]
        self._engine = Engine(self._layers)
        self._lock = threading.Lock()
        self._hidden_size = preset.hidden_size
        self._description = pb.DescribeResponse(
            version="baseline",
            family=f"demo:{name}",
            fingerprint=f"baseline:{name}",
            device=torch.cuda.get_device_name(),
            layers=range(num_layers),
            hidden_size=preset.hidden_size,
            expert_width=preset.expert_width,
            num_experts=preset.num_experts,
            experts_held=preset.num_experts,
            top_k=preset.top_k,
            shared_width=preset.expert_width if preset.deepseek else 0,
            compute_dtype=pb.DTYPE_BF16,
            formats=["FP8_BLOCK" if preset.deepseek else "BF16"],
            max_batch_tokens=MAX_TOKENS,
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_top_k=preset.top_k,
        )

    def describe(self, _: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeResponse:
        return self._description

    def forward(
        self, request: pb.ForwardRequest, context: grpc.ServicerContext
    ) -> pb.ForwardResponse:
        if not 0 <= request.layer < len(self._layers):
            context.abort(grpc.StatusCode.NOT_FOUND, f"layer {request.layer} is not held")
        if request.HasField("topk_ids") or request.HasField("router_logits"):
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "only the layer's own router is served")
        if request.output_dtype not in (pb.DTYPE_UNSPECIFIED, pb.DTYPE_BF16):
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "only BF16 output is served")
        data, scales, tokens = self._unpack(request, context)
        arrival = time.perf_counter()
        with self._lock:
            queue_seconds = time.perf_counter() - arrival
            output, compute_seconds = self._engine.run(request.layer, data, scales, tokens)
        reply = pb.ForwardResponse(
            queue_seconds=queue_seconds,
            compute_seconds=compute_seconds,
            batch_tokens=min(tokens, MAX_TOKENS),
        )
        # Set in place: a Tensor passed to the constructor would be copied.
        reply.output.dtype = pb.DTYPE_BF16
        reply.output.shape.extend((tokens, self._hidden_size))
        reply.output.data = output
        return reply

    def _unpack(
        self, request: pb.ForwardRequest, context: grpc.ServicerContext
    ) -> tuple[bytes, bytes, int]:
        x, hidden = request.hidden_states, self._hidden_size
        if len(x.shape) != 2 or x.shape[1] != hidden:
            context.abort(INVALID, f"expected the shape [T, {hidden}], got {x.shape}")
        if x.dtype not in (pb.DTYPE_BF16, pb.DTYPE_F8_E4M3):
            context.abort(INVALID, f"expected BF16 or F8_E4M3, got the dtype {x.dtype}")
        # Each reading of a bytes field copies it.
        data, scales, tokens = x.data, request.hidden_scales.data, x.shape[0]
        values = tokens * hidden
        expected = (2 * values, 0) if x.dtype == pb.DTYPE_BF16 else (values, 4 * values // BLOCK)
        if (sizes := (len(data), len(scales))) != expected:
            context.abort(INVALID, f"expected {expected} bytes of values and scales, got {sizes}")
        return data, scales, tokens


def create_server(experts: Experts, threads: int) -> grpc.Server:
    options = {
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
        "grpc.so_reuseport": 0,
        # Clients may ping as often as they like.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,
    }
    server = grpc.server(ThreadPoolExecutor(threads), options=list(options.items()))
    methods = {
        "Describe": grpc.unary_unary_rpc_method_handler(
            experts.describe, pb.DescribeRequest.FromString, pb.DescribeResponse.SerializeToString
        ),
        "Forward": grpc.unary_unary_rpc_method_handler(
            experts.forward, pb.ForwardRequest.FromString, pb.ForwardResponse.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    status = health.HealthServicer()  # An open Watch holds no thread.
    for name in ("", SERVICE):
        status.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    return server


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_model_flags(parser)
    parser.add_argument("--listen", default="127.0.0.1:50051", metavar="HOST:PORT")
    parser.add_argument("--threads", type=int, default=4)
    flags = parser.parse_args()
    server = create_server(Experts(flags.preset, flags.layers), flags.threads)
    port = server.add_insecure_port(flags.listen)
    server.start()
    print(f"ready on {flags.listen.rpartition(':')[0]}:{port}", file=sys.stderr, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
