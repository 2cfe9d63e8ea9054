"""A size of terabytes, in a file or a request, is refused at once by a process that has 1 GiB."""

import json
import math
import os
import resource
import struct
import subprocess

import grpc
import pytest
import torch
from checkpoints import random_tokens
from generated import Requests, connect, wire
from programs import ANY_PORTS, BIN, Server

GIB, TIB = 1 << 30, 1 << 40
# It counts all private memory that can be written, touched or not, but not the libraries' code.
MEMORY = resource.RLIMIT_DATA
BLOCK = "model.layers.0.mlp."
SMALL = {"hidden_size": 4, "moe_intermediate_size": 3, "num_experts": 2}
LARGEST = {"hidden_size": 16384, "moe_intermediate_size": 65536, "num_experts": 1024}


def capped_refusal(program, *arguments):
    """The one line of a program that has 1 GiB and 2 s of processor time."""
    command = ["prlimit", f"--data={GIB}", "--cpu=2", BIN / program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1, result
    (line,) = result.stderr.splitlines()
    return line


def write_header(path, header, data_bytes=0, length=None):
    """A safetensors file. Its data is a hole, which takes no room on the disk."""
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", length or len(text)) + text)
    os.truncate(path, 8 + len(text) + data_bytes)


def entry(shape, size=None):
    return {"dtype": "BF16", "shape": shape, "data_offsets": [0, size or 2 * math.prod(shape)]}


def write_config(folder, sizes):
    config = {"model_type": "expertd", "num_experts_per_tok": 1, **sizes}
    (folder / "config.json").write_text(json.dumps(config))


def model_refusal(folder):
    flags = [f"--model={folder}", "--device=cpu", "--queue_mib=16", *ANY_PORTS]
    return capped_refusal("expertd", *flags)


@pytest.fixture(scope="module")
def server():
    with Server("--demo", "--device=cpu", "--cpu_threads=2", "--queue_mib=16") as server:
        resource.prlimit(server.process.pid, MEMORY, (GIB, GIB))
        yield server


@pytest.fixture(params=["expertd", "expertctl"])
def reader(request, tmp_path, server):
    """Gives the line with which a program refuses a file that has one tensor."""
    path = tmp_path / "model.safetensors"

    def refusal(tensor, **file):
        if request.param == "expertd":
            write_config(tmp_path, SMALL)
            write_header(path, {BLOCK + "experts.0.gate_proj.weight": tensor}, **file)
            return model_refusal(tmp_path)
        write_header(path, {"hidden_states": tensor}, **file)
        files = [f"--input={path}", f"--output={tmp_path}/out"]
        return capped_refusal(
            "expertctl", "forward", f"--target={server.target}", "--layer=0", *files
        )

    return refusal


@pytest.mark.parametrize(
    ("tensor", "file", "text"),
    [
        (entry([3, 4]), {"length": TIB}, f"it claims a header of {TIB} bytes"),
        (entry([3, 4]), {"length": TIB, "data_bytes": TIB}, f"it claims a header of {TIB} bytes"),
        (entry([2**31, 256]), {"data_bytes": 24}, f"lies at bytes 0 to {TIB}, and the file has 24"),
        (entry([2**31, 256], 24), {"data_bytes": 24}, f"expected {TIB} bytes for BF16"),
        (entry([2**62, 256], 24), {"data_bytes": 24}, f"[{2**62}, 256] is impossible"),
        (entry([1e30, 256], 24), {"data_bytes": 24}, "whole numbers below 2^63"),
        (entry([2**31, 256]), {"data_bytes": TIB}, f"[{2**31}, 256]"),
    ],
)
def test_a_safetensors_header(reader, tensor, file, text):
    assert text in reader(tensor, **file)


@pytest.mark.parametrize(
    ("sizes", "text"),
    [
        ({"hidden_size": TIB}, f"hidden_size must be a whole number, got {TIB}"),
        ({"hidden_size": 2**31 - 1}, "the hidden size must be 1 to 16384"),
        ({"moe_intermediate_size": 2**31 - 1}, "the expert width must be 1 to 65536"),
        ({"num_experts": 2**31 - 1}, "the number of experts must be 1 to 1024"),
        ({"num_hidden_layers": 2**31 - 1}, "num_hidden_layers must be at most 4096"),
        (LARGEST | {"num_hidden_layers": 4096}, "implies the shape [65536, 16384], got [3, 4]"),
    ],
)
def test_a_config(tmp_path, sizes, text):
    write_config(tmp_path, SMALL | sizes)
    header = {BLOCK + "experts.0.gate_proj.weight": entry([3, 4])}
    write_header(tmp_path / "model.safetensors", header, 24)
    assert text in model_refusal(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_json_file(tmp_path, name):
    write_config(tmp_path, SMALL)
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, TIB)
    assert f"{name}: expected at most 100000000 bytes of JSON, got {TIB}" in model_refusal(tmp_path)


def test_a_sound_checkpoint_of_terabytes(tmp_path):
    write_config(tmp_path, LARGEST)
    h, i, e = LARGEST.values()
    shapes = {
        "gate.weight": [e, h],
        "experts.gate_up_proj": [e, 2 * i, h],
        "experts.down_proj": [e, h, i],
    }
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[BLOCK + name] = entry(shape) | {"data_offsets": [begin, end]}
    write_header(tmp_path / "model.safetensors", header, end)
    assert "the model does not fit on cpu" in model_refusal(tmp_path)


def test_an_input_of_trillions_of_empty_tokens(tmp_path, server):
    header = {"hidden_states": entry([TIB, 0]), "topk_ids": entry([TIB, 0]) | {"dtype": "I32"}}
    write_header(tmp_path / "in", header)
    flags = [f"--input={tmp_path}/in", f"--output={tmp_path}/out", "--return_routing"]
    line = capped_refusal("expertctl", "forward", f"--target={server.target}", "--layer=0", *flags)
    assert f"[{TIB}, 0]" in line


X = wire(random_tokens(2, 256))
IDS, WEIGHTS = wire(torch.zeros(2, 1, dtype=torch.int64)), wire(torch.ones(2, 1))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"hidden_states": X | {"shape": [2**31, 256]}}, f"hidden_states: expected {TIB} bytes"),
        ({"hidden_states": X | {"shape": [2**32 + 2, 256]}}, f"[{2**32 + 2}, 256], got 1024"),
        ({"hidden_states": X | {"shape": [2, TIB]}}, f"[T, 256], got [2, {TIB}]"),
        ({"hidden_states": X | {"shape": [TIB, 0], "data": b""}}, f"[T, 256], got [{TIB}, 0]"),
        ({"topk_ids": IDS | {"shape": [2, TIB]}, "topk_weights": WEIGHTS}, "[2, 1 to 32], got"),
        ({"router_logits": X | {"shape": [TIB, 16]}}, f"[2, 16], got [{TIB}, 16]"),
    ],
)
def test_a_request(pb, server, fields, text):
    sound = {"layer": 0, "hidden_states": X}
    with connect(server) as stub, Requests() as requests:
        with pytest.raises(grpc.RpcError) as failure:
            stub.Forward(pb.ForwardRequest(**sound | fields), timeout=10)
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert text in failure.value.details()

        replies = stub.ForwardStream(requests, timeout=10)
        requests.send(pb.ForwardRequest(**sound | fields))
        assert text in next(replies).error
        requests.send(pb.ForwardRequest(**sound, call_tokens=TIB))
        assert next(replies).output == stub.Forward(pb.ForwardRequest(**sound)).output
