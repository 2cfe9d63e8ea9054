"""Compressed requests, and other ways to make a few bytes cost the server much."""

import contextlib
import socket
import struct
import zlib
from pathlib import Path

import grpc
import pytest
from checkpoints import random_tokens
from generated import Requests, connect, wire
from programs import Server, peak_bytes

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
METHODS = [
    "/expertd.v1.Experts/Describe",
    "/expertd.v1.Experts/Forward",
    "/expertd.v1.Experts/ForwardStream",
    "/inference.GRPCInferenceService/ModelInfer",
    "/inference.GRPCInferenceService/ModelReady",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    REFLECTION,
]
WINDOW_BITS = {"gzip": 31, "deflate": 15}
DATA, HEADERS, RESET, SETTINGS = 0, 1, 3, 4
END_STREAM, END_HEADERS = 1, 4


@pytest.fixture(scope="module")
def server():
    with Server("--demo", "--device=cpu", "--health_listen=127.0.0.1:0") as server:
        yield server


def bomb(encoding, mebibytes):
    """So many zeros, with no end."""
    compressor = zlib.compressobj(9, wbits=WINDOW_BITS[encoding])
    first, later = (
        compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + later * (mebibytes - 1)


def frame(kind, flags, payload, stream=1):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def send_compressed(target, method, encoding, message):
    """By hand, since gRPC would take seconds to compress it. Returns the reply's header bytes."""
    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "test"}
    fields |= {"content-type": "application/grpc", "te": "trailers", "grpc-encoding": encoding}
    headers = b"".join(
        bytes([0, len(key), *key.encode(), len(value), *value.encode()])
        for key, value in fields.items()
    )
    body = struct.pack(">BI", 1, len(message)) + message
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, b"", stream=0)
    start += frame(HEADERS, END_HEADERS, headers)
    data = [frame(DATA, 0, body[i : i + 16384]) for i in range(0, len(body), 16384)]
    with socket.create_connection(target.split(":"), 20) as caller, caller.makefile("rb") as reply:
        caller.sendall(start + b"".join(data) + frame(DATA, END_STREAM, b""))
        while True:
            head = reply.read(9)
            payload = reply.read(int.from_bytes(head[:3]))
            if head[3] == RESET or (head[3] == HEADERS and head[4] & END_STREAM):
                return payload


@pytest.mark.parametrize("encoding", WINDOW_BITS)
def test_a_bomb_is_refused_on_every_method_within_a_bound(server, encoding):
    before = peak_bytes(server.process.pid)
    small = bomb(encoding, 48)  # It fits HTTP/2's first window.
    for method in METHODS:
        assert b"inflates to over" in send_compressed(server.target, method, encoding, small), (
            method
        )
    assert b"larger than max" in send_compressed(server.health_target, METHODS[5], encoding, small)
    assert b"does not inflate" in send_compressed(server.target, METHODS[1], encoding, small[:99])
    assert peak_bytes(server.process.pid) < before + (40 << 20)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests_are_served(pb, server, compression):
    request = pb.ForwardRequest(layer=0, hidden_states=wire(random_tokens(1500, 256)))
    with connect(server) as stub:
        expected = stub.Forward(request).output
        assert stub.Forward(request, compression=compression).output == expected
        assert next(stub.ForwardStream(iter([request]), compression=compression)).output == expected


def test_reflection_takes_no_large_message_and_no_thread_for_a_stream(server):
    def threads():
        return len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))

    list_services = b"\x3a\x00"
    with grpc.insecure_channel(server.target) as channel, contextlib.ExitStack() as stack:
        before, streams = threads(), []
        for _ in range(40):
            requests = stack.enter_context(Requests())
            streams.append(channel.stream_stream(REFLECTION)(requests))
            requests.send(list_services)
            assert b"expertd.v1.Experts" in next(streams[-1])
        assert threads() < before + 10
        with pytest.raises(grpc.RpcError, match="bytes that are not tensor data"):
            next(channel.stream_stream(REFLECTION)(iter([list_services * 500_000])))
