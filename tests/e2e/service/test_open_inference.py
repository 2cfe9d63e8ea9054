"""The Open Inference Protocol, through other people's clients and their copy of its messages."""

import base64
import csv
import json
import os
import re

import grpc
import ml_dtypes
import numpy as np
import pytest
import tools
import torch
import tritonclient.grpc as triton
from checkpoints import random_model, random_tokens
from families import HIDDEN
from programs import Server, eventually, peak_bytes
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

SERVICE = "inference.GRPCInferenceService"
INVALID, NOT_FOUND = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND
ALL_OUTPUTS = ["topk_weights", "output", "topk_ids"]

X = random_tokens(6, 256, torch.float32).view(2, 3, 256)
LOGITS = random_tokens(6, 16).view(2, 3, 16)
IDS = torch.tensor([[3, 15], [-1, 2], [7, 7]]).repeat(2, 1, 1)
ROUTES = {"topk_ids": IDS, "topk_weights": random_tokens(6, 2, torch.float32).view(2, 3, 2)}


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def as_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def inputs_of(tensors):
    arrays = {name: as_numpy(tensor) for name, tensor in tensors.items()}
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def check_against_expertctl(server, layer, tensors, flags=(), outputs=(), **options):
    wanted = [triton.InferRequestedOutput(name) for name in outputs]
    with triton.InferenceServerClient(server.target) as client:
        result = client.infer(f"layer_{layer}", inputs_of(tensors), outputs=wanted, **options)
    reply = result.get_response()
    assert [output.name for output in reply.outputs] == list(outputs or ["output"])
    expected = server.forward(layer, *flags, **tensors)
    for output in reply.outputs:
        assert bits(result.as_numpy(output.name)) == bits(as_numpy(expected[output.name]))
    return reply


def call(server, message, method="ModelInfer"):
    with grpc.insecure_channel(server.target) as channel:
        return channel.unary_unary(f"/{SERVICE}/{method}")(message)


def infer(server, **fields):
    message = ModelInferRequest(**{"model_name": "layer_1"} | fields).SerializeToString()
    return ModelInferResponse.FromString(call(server, message))


def described(name, tensor, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": list(tensor.shape)}


def typed(name, tensor):
    datatype, field = {
        torch.float32: ("FP32", "fp32_contents"),
        torch.int32: ("INT32", "int_contents"),
        torch.int64: ("INT64", "int64_contents"),
    }[tensor.dtype]
    return described(name, tensor, datatype) | {"contents": {field: tensor.flatten().tolist()}}


def test_tritonclient_finds_the_server_and_its_models(demo):
    with triton.InferenceServerClient(demo.target) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("layer_3", "1")
        about = client.get_server_metadata(as_json=True)
        assert about == {"name": "expertd", "version": demo.describe()["version"]}
        tensor = {"datatype": "BF16", "shape": ["-1", "256"]}
        assert client.get_model_metadata("layer_2", as_json=True) == {
            "name": "layer_2",
            "versions": ["1"],
            "platform": "expertd",
            "inputs": [tensor | {"name": "hidden_states"}],
            "outputs": [tensor | {"name": "output"}],
        }
        for ask in (client.is_model_ready, client.get_model_metadata, client.get_model_config):
            with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*layer_N for N in 0-3"):
                ask("layer_4")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(), (0,), (70,), (2, 3), (5, 1000)])
def test_tritonclient_gets_the_bits_of_expertctl(demo, dtype, leading):
    x = random_tokens(torch.Size(leading).numel(), 256, dtype).view(*leading, 256)
    reply = check_against_expertctl(demo, 2, {"hidden_states": x}, request_id="mine")
    assert (reply.model_name, reply.model_version, reply.id) == ("layer_2", "1", "mine")
    for name in ("compute_us", "batch_tokens"):
        assert (reply.parameters[name].int64_param > 0) == (x.numel() > 0)


@pytest.mark.parametrize(
    ("tensors", "flags", "parameters"),
    [
        ({}, ["--output_dtype=F16"], {"output_dtype": "FP16"}),
        ({"router_logits": LOGITS}, [], {}),
        ({"router_logits": LOGITS, "topk_ids": IDS.int()}, [], {}),
        (ROUTES, ["--routed_only"], {"routed_only": True}),
    ],
)
def test_optional_inputs_outputs_and_parameters(demo, tensors, flags, parameters):
    parameters = parameters | {"fingerprint": demo.describe()["fingerprint"]}
    tensors = tensors | {"hidden_states": X}
    flags = [*flags, "--return_routing"]
    check_against_expertctl(demo, 1, tensors, flags, ALL_OUTPUTS, parameters=parameters)


def test_fp8_hidden_states(demo):
    x, scales = X.to(torch.float8_e4m3fn), ROUTES["topk_weights"]
    inputs = [described("hidden_states", x, "FP8_E4M3"), described("hidden_scales", scales)]
    reply = infer(demo, inputs=inputs, raw_input_contents=[bytes_of(x), bytes_of(scales)])
    expected = demo.forward(1, hidden_states=x, hidden_scales=scales)["output"]
    assert reply.raw_output_contents == [bytes_of(expected)]


def test_a_shard_of_a_model_whose_router_has_its_own_input(tmp_path):
    random_model("gemma4").save_pretrained(tmp_path)
    x = random_tokens(8)
    tensors = {"hidden_states": x[:4], "router_input": x[4:]}
    with (
        Server(f"--model={tmp_path}", "--device=cpu", "--experts=0-1") as server,
        triton.InferenceServerClient(server.target) as client,
    ):
        metadata = client.get_model_metadata("layer_0")
        assert {i.name: i.shape for i in metadata.inputs} == {n: [-1, HIDDEN] for n in tensors}
        assert metadata.outputs[0].datatype == "FP32"
        with pytest.raises(InferenceServerException, match=r"PRECONDITION\] allow_partial"):
            client.infer("layer_0", inputs_of(tensors))
        partial = {"allow_partial": True}
        check_against_expertctl(server, 0, tensors, ["--allow_partial"], parameters=partial)


@pytest.mark.parametrize(("ids", "sequences"), [(IDS, 2), (IDS.int(), 2), (IDS, 0)])
def test_typed_contents_are_answered_in_kind(demo, ids, sequences):
    tensors = ROUTES | {"topk_ids": ids, "hidden_states": X}
    tensors = {name: tensor[:sequences] for name, tensor in tensors.items()}
    expected = demo.forward(1, "--return_routing", **tensors)
    inputs = [typed(*item) for item in tensors.items()]
    reply = infer(demo, inputs=inputs, outputs=[{"name": name} for name in ALL_OUTPUTS])
    outputs = [typed(name, expected[name]) for name in ALL_OUTPUTS]
    assert reply.outputs == ModelInferResponse(outputs=outputs).outputs
    assert not reply.raw_output_contents

    reply = infer(demo, inputs=inputs, parameters={"output_dtype": {"string_param": "BF16"}})
    expected = demo.forward(1, "--output_dtype=BF16", **tensors)
    assert reply.raw_output_contents == [bytes_of(expected["output"])]


def delimited(field, body):
    """A field of a protobuf message, with its length in four bytes."""
    length = [len(body) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [len(body) >> 21]
    return bytes([field << 3 | 2, *length]) + body


def with_contents(description, contents):
    """A request with one input, whose contents are these encoded bytes."""
    tensor = ModelInferRequest.InferInputTensor(**description).SerializeToString()
    return delimited(1, b"layer_1") + delimited(5, tensor + delimited(5, contents))


def test_typed_values_may_come_in_several_runs_or_one_by_one(demo):
    values = bytes_of(X)
    contents = delimited(6, values[:40]) + b"\x35" + values[40:44] + delimited(6, values[44:])
    reply = call(demo, with_contents(described("hidden_states", X), contents))
    output = ModelInferResponse.FromString(reply).outputs[0].contents.fp32_contents
    assert output == demo.forward(1, hidden_states=X)["output"].flatten().tolist()


RAW, TYPED = described("hidden_states", X), typed("hidden_states", X)
SHARED = {"parameters": {"shared_memory_region": {"string_param": "region"}}}


def typed_inputs(*inputs):
    return {"inputs": inputs, "raw_input_contents": []}


def parameter(name, **value):
    return {"parameters": {name: value}}


@pytest.mark.parametrize(
    ("fields", "code", "text"),
    [
        ({"model_name": "layer_4"}, NOT_FOUND, '"layer_4" is not held here'),
        ({"model_name": "layer_01"}, NOT_FOUND, "layer_N for N in 0-3"),
        ({"model_name": "1"}, NOT_FOUND, "layer_N for N in 0-3"),
        ({"model_name": "\n" * 9000}, NOT_FOUND, r'\n\n..." is not held'),
        ({"model_version": "2"}, NOT_FOUND, 'no version "2"'),
        ({"inputs": [RAW | {"name": "layer"}]}, INVALID, 'no input "layer"; the inputs are'),
        ({"outputs": [{"name": "y"}]}, INVALID, 'no output "y"; the outputs are'),
        ({"outputs": [{"name": "output"}] * 2}, INVALID, "output: the output is asked for twice"),
        (typed_inputs(TYPED, TYPED), INVALID, "hidden_states: the input is given twice"),
        (typed_inputs(), INVALID, "hidden_states: it is required"),
        (parameter("path", string_param="x"), INVALID, '"path" is not supported; the parameters'),
        (parameter("routed_only", int64_param=1), INVALID, "expected the value in bool_param"),
        (parameter("routed_only", bool_param=True), INVALID, "routed_only: it needs"),
        (parameter("output_dtype", string_param="F32"), INVALID, "not one of BF16, FP16, FP32"),
        (parameter("timeout", int64_param=-1), INVALID, "expected 0 or more"),
        (parameter("fingerprint", string_param="0"), grpc.StatusCode.FAILED_PRECONDITION, "s 0"),
        ({"inputs": [RAW | SHARED]}, INVALID, "send tensors in the message"),
        ({"outputs": [{"name": "output"} | SHARED]}, INVALID, "send tensors in the message"),
        ({"inputs": [TYPED]}, INVALID, "no fp32_contents beside raw_input_contents"),
        ({"inputs": [RAW, typed("topk_ids", IDS)]}, INVALID, "each of the 2 inputs, got 1"),
        (typed_inputs(TYPED | {"datatype": "BF16"}), INVALID, "BF16 values in raw_input_contents"),
        (typed_inputs(typed("topk_ids", IDS) | {"datatype": "INT32"}), INVALID, "in int_contents"),
        (typed_inputs(typed("hidden_states", IDS)), INVALID, "floating-point datatype, got INT64"),
        ({"inputs": [RAW | {"datatype": "FP64"}]}, INVALID, '"FP64" is not one of'),
        ({"raw_input_contents": [b"abc"]}, INVALID, "6144 bytes for F32 [2, 3, 256], got 3"),
        (typed_inputs(TYPED | {"shape": [256]}), INVALID, "1024 bytes for F32 [256], got 6144"),
        (typed_inputs(typed("topk_ids", IDS) | {"shape": [2]}), INVALID, "16 bytes for I64 [2]"),
        ({"inputs": [RAW | {"shape": []}]}, INVALID, "one dimension or more"),
        ({"inputs": [RAW | {"shape": [-2, -3, 256]}]}, INVALID, "impossible"),
        ({"inputs": [RAW | {"shape": [2**40, 2**40, 0]}]}, INVALID, "impossible"),
        ({"inputs": [RAW | {"shape": [12, 128]}]}, INVALID, "shape [T, 256], got [12, 128]"),
        (
            typed_inputs(TYPED, typed("topk_ids", IDS.view(3, 2, 2))),
            INVALID,
            "topk_ids: expected the leading dimensions [2, 3] of hidden_states",
        ),
    ],
)
def test_a_bad_request_is_refused_and_counted(demo, fields, code, text):
    good = {"inputs": [RAW], "raw_input_contents": [bytes_of(X)]}
    counter = ("expertd_requests_total", code.name)
    before = demo.metric(*counter)
    with pytest.raises(grpc.RpcError) as failure:
        infer(demo, **good | fields)
    assert failure.value.code() == code
    assert text in failure.value.details()
    assert demo.metric(*counter) == before + 1
    assert infer(demo, **good).outputs[0].shape == [2, 3, 256]


def test_a_message_does_not_grow_in_the_parser():
    size = 40 << 20
    ids = {"name": "topk_ids", "datatype": "INT64", "shape": [size, 1]}
    cases = [
        ("ModelInfer", b"\x2a\x00" * (size // 2), "not tensor data"),  # Empty inputs.
        ("ModelReady", b"\x78\x00" * (size // 2), "not tensor data"),  # Unknown fields.
        ("ModelInfer", with_contents(ids, delimited(3, bytes(size))), "would pass the limit"),
        ("ModelInfer", with_contents(RAW, delimited(5, bytes(size))), "got uint64_contents"),
        ("ModelInfer", with_contents(ids | {"shape": [1]}, delimited(3, b"\0\x80")), "not valid"),
        ("ModelInfer", b"\xff\xff", "not a valid inference.ModelInferRequest"),
    ]
    with Server("--demo", "--device=cpu") as server:
        before = peak_bytes(server.process.pid)
        for method, message, text in cases:
            with pytest.raises(grpc.RpcError, match=text):
                call(server, message, method)
        assert peak_bytes(server.process.pid) - before < 6 * size


@pytest.fixture
def one_core():
    """A server started now has one thread for its calls, and one for their work."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.usefixtures("one_core")
def test_calls_that_expire_or_are_cancelled_do_not_run_and_a_drain_is_not_ready():
    flags = ["--max_batch_tokens=65536", "--queue_mib=512"]
    large = inputs_of({"hidden_states": random_tokens(1024, 256).repeat(64, 1)})
    waiting = inputs_of({"hidden_states": random_tokens(300, 256)})  # Too large to overtake.
    with (
        Server("--demo", "--device=cpu", *flags) as server,
        triton.InferenceServerClient(server.target) as client,
    ):
        errors = []

        def send(inputs, **options):
            done = lambda result, error: errors.append(error and error.status())  # noqa: E731
            return client.async_infer("layer_0", inputs, done, **options)

        def send_large():
            send(large)
            eventually(lambda: server.metric("expertd_queue_bytes") >= 64 << 20)
            assert client.is_server_live()  # The one thread answers once it has queued the call.

        send_large()
        eventually(lambda: server.metric("expertd_queue_requests") == 0)
        cancelled = send(waiting)
        eventually(lambda: server.metric("expertd_queue_requests") == 1)
        cancelled.cancel()
        send(waiting, timeout=100)
        eventually(lambda: len(errors) == 3 and server.metric("expertd_queue_bytes") == 0)
        assert set(errors) == {None, "StatusCode.CANCELLED", "StatusCode.DEADLINE_EXCEEDED"}
        assert server.metric("expertd_batch_size_tokens_sum") == 65536

        send_large()
        server.process.terminate()
        eventually(lambda: not client.is_server_ready())
        assert (client.is_server_live(), client.is_model_ready("layer_0")) == (True, False)
        assert eventually(lambda: errors[3:]) == [None]
        assert server.process.wait(timeout=10) == 0


def test_the_health_port_does_not_serve_it():
    with Server("--demo", "--device=cpu", "--health_listen=127.0.0.1:0") as server:
        server.target = re.search(r"health on (\S+)", server.log())[1]
        for method in ("ServerLive", "ModelInfer"):
            with pytest.raises(grpc.RpcError) as failure:
                call(server, b"", method)
            assert failure.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_grpcurl_calls_every_service_through_reflection(demo):
    def grpcurl(method, **request):
        arguments = ["-plaintext", "-d", "@", demo.target, method]
        return json.loads(tools.output("grpcurl", *arguments, stdin=json.dumps(request)))

    services = tools.output("grpcurl", "-plaintext", demo.target, "list").split()
    assert {SERVICE, "expertd.v1.Experts", "grpc.health.v1.Health"} <= set(services)
    assert grpcurl("grpc.health.v1.Health/Check") == {"status": "SERVING"}
    assert grpcurl(f"{SERVICE}/ServerReady") == {"ready": True}
    assert grpcurl("expertd.v1.Experts/Describe")["hidden_size"] == 256

    expected = bytes_of(demo.forward(3, hidden_states=X)["output"])
    data = base64.b64encode(bytes_of(X)).decode()
    tensor = {"dtype": "DTYPE_F32", "shape": [6, 256], "data": data}
    reply = grpcurl("expertd.v1.Experts/Forward", layer=3, hidden_states=tensor)
    assert base64.b64decode(reply["output"]["data"]) == expected
    method = f"{SERVICE}/ModelInfer"
    reply = grpcurl(method, model_name="layer_3", inputs=[RAW], raw_input_contents=[data])
    assert base64.b64decode(reply["raw_output_contents"][0]) == expected
    reply = grpcurl(method, model_name="layer_3", inputs=[TYPED])
    values = reply["outputs"][0]["contents"]["fp32_contents"]
    assert np.array(values, np.float32).tobytes() == expected


@pytest.mark.parametrize(("tokens", "flags"), [(1, []), (8, ["-b", "8", "--async"])])
def test_perf_analyzer_measures_a_layer(tmp_path, monkeypatch, tokens, flags):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tools.PERF_ANALYZER_LIBRARIES), prepend=":")
    table = tmp_path / "table.csv"
    with Server("--demo", "--device=cpu") as server:
        target = ["-i", "grpc", "-u", server.target, "-m", "layer_0", "-f", table]
        tools.output("perf_analyzer", *target, "--request-count=200", *flags)
        values = server.metrics()
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    calls = {key[1]: n for key, n in values.items() if key[0] == "expertd_requests_total" and n}
    assert calls == {"OK": 200}
    assert values["expertd_tokens_total",] == 200 * tokens
