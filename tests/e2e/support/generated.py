"""A plain gRPC client, with stubs made from the proto file alone."""

import contextlib
import importlib
import queue
import shutil
import subprocess
import sys

import grpc
import torch
from programs import ROOT


def compile_proto(out):
    plugin = f"--plugin=protoc-gen-grpc={shutil.which('grpc_python_plugin')}"
    outputs = [f"--python_out={out}", f"--grpc_out={out}"]
    subprocess.run(
        ["protoc", f"-I{ROOT}/proto", plugin, *outputs, "expertd/v1/expertd.proto"], check=True
    )
    sys.path.insert(0, str(out))
    importlib.reload(importlib.import_module("expertd"))  # It looks for stubs as it is imported.
    return importlib.import_module("expertd.v1.expertd_pb2")


@contextlib.contextmanager
def connect(server, *more_options):
    """A stub on a connection of its own. It needs the fixture `pb`."""
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.target, [*options, *more_options]) as channel:
        yield importlib.import_module("expertd.v1.expertd_pb2_grpc").ExpertsStub(channel)


def wire(tensor):
    names = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64"}
    data = tensor.view(torch.uint8).numpy().tobytes()
    return {"dtype": f"DTYPE_{names[tensor.dtype]}", "shape": tensor.shape, "data": data}


class Requests(contextlib.AbstractContextManager):
    """The sending side of a stream."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __next__(self):
        return next(iter(self._queue.get, None))

    def __exit__(self, *_):
        self.close()

    def send(self, request):
        self._queue.put(request)

    def close(self):
        self._queue.put(None)
