"""The service as a plain gRPC client sees it, with stubs made from the proto file alone."""

import grpc
import pytest
import torch
from checkpoints import random_tokens
from generated import connect, wire

INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def stub(pb, demo):
    with connect(demo) as stub:
        yield stub


X = wire(random_tokens(2, 256))
FP8 = X | {"dtype": "DTYPE_F8_E4M3", "data": bytes(512)}
LOGITS = wire(torch.ones(2, 16))


def routes(*ids):
    return {"topk_ids": wire(torch.tensor(ids)), "topk_weights": wire(torch.ones(2, len(ids[0])))}


# The last two give replies just under and over gRPC's usual limit of 4 MiB.
@pytest.mark.parametrize("tokens", [0, 1, 70, 8191, 8193])
def test_a_generated_client_gets_the_answer_of_ours(pb, stub, demo, tokens):
    x = random_tokens(tokens, 256)
    reply = stub.Forward(pb.ForwardRequest(layer=2, hidden_states=wire(x)))
    assert reply.output == pb.Tensor(**wire(demo.forward(2, hidden_states=x)["output"]))
    assert (reply.compute_seconds > 0) == (reply.batch_tokens > 0) == (tokens > 0)


def test_describe_lists_the_layers(pb, stub):
    info = stub.Describe(pb.DescribeRequest())
    assert (info.family, list(info.layers), info.hidden_size) == ("demo:small", [0, 1, 2, 3], 256)


@pytest.mark.parametrize(
    ("fields", "code", "text"),
    [
        ({"hidden_states": wire(torch.ones(2, 255))}, INVALID, "shape [T, 256], got [2, 255]"),
        ({"hidden_states": X | {"shape": [512]}}, INVALID, "hidden_states: expected the shape"),
        ({"hidden_states": X | {"shape": [-2, 256]}}, INVALID, "impossible"),
        ({"hidden_states": X | {"shape": [2**62, 256]}}, INVALID, "impossible"),
        ({"hidden_states": X | {"data": b"abc"}}, INVALID, "expected 1024 bytes"),
        ({"hidden_states": X | {"dtype": "DTYPE_I32"}}, INVALID, "got I32"),
        ({"hidden_states": X | {"dtype": 77}}, INVALID, "the unknown value 77"),
        ({"hidden_states": None}, INVALID, "hidden_states: it is required"),
        ({"output_dtype": "DTYPE_I64"}, INVALID, "output_dtype"),
        (routes([0, 1], [16, 2]), INVALID, "expected ids from -1 to 15, got 16 at [1, 0]"),
        (routes([0], [2**32]), INVALID, "got 4294967296"),
        (routes([0] * 33, [0] * 33), INVALID, "1 to 32"),
        (routes([0], [1]) | {"topk_weights": None}, INVALID, "topk_weights"),
        (routes([0], [1]) | {"router_logits": LOGITS}, INVALID, "and no router_logits"),
        ({"router_logits": X}, INVALID, "router_logits: expected the shape [2, 16]"),
        ({"router_input": X}, INVALID, "this model's router reads hidden_states"),
        ({"routed_only": True}, INVALID, "routed_only: it needs"),
        ({"hidden_scales": LOGITS}, INVALID, "hidden_scales: expected none"),
        ({"hidden_states": FP8}, INVALID, "hidden_scales: it is required"),
        ({"hidden_states": FP8, "hidden_scales": LOGITS}, INVALID, "the shape [2, 2]"),
        ({"timeout_seconds": float("nan")}, INVALID, "timeout_seconds: expected 0 or more"),
        ({"layer": None}, INVALID, "layer: it is required"),
        ({"layer": 4}, grpc.StatusCode.NOT_FOUND, "the layers held are 0-3"),
        ({"fingerprint": "0123"}, grpc.StatusCode.FAILED_PRECONDITION, "expects 0123"),
    ],
)
def test_a_bad_request_is_refused_and_the_server_goes_on(pb, stub, fields, code, text):
    good = {"layer": 0, "hidden_states": X}
    before = stub.Forward(pb.ForwardRequest(**good)).output
    with pytest.raises(grpc.RpcError) as failure:
        stub.Forward(pb.ForwardRequest(**good | fields))
    assert failure.value.code() == code
    assert text in failure.value.details()
    assert stub.Forward(pb.ForwardRequest(**good)).output == before

    requests = [pb.ForwardRequest(**good | fields, id=1), pb.ForwardRequest(**good, id=2)]
    refused, answered = sorted(stub.ForwardStream(iter(requests)), key=lambda reply: reply.id)
    assert (refused.code, refused.error) == (code.value[0], failure.value.details())
    assert not refused.HasField("output")
    assert (answered.code, answered.output) == (0, before)


def test_a_message_over_the_limit_is_refused(pb, stub):
    x = X | {"shape": [2**19, 256], "data": bytes(2**28)}
    request = pb.ForwardRequest(layer=0, hidden_states=x)
    for call in (stub.Forward, lambda request: list(stub.ForwardStream(iter([request])))):
        with pytest.raises(grpc.RpcError) as failure:
            call(request)
        assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_stream_answers_each_request_once_with_the_bits_of_forward(pb, stub):
    requests = [
        pb.ForwardRequest(id=i, layer=i % 4, hidden_states=wire(random_tokens(tokens, 256)))
        for i, tokens in enumerate([5000, *range(40)])
    ]
    replies = sorted(stub.ForwardStream(iter(requests)), key=lambda reply: reply.id)
    assert [r.output for r in replies] == [stub.Forward(request).output for request in requests]


def test_a_message_that_is_no_request_ends_the_stream_after_the_earlier_replies(pb, demo):
    with grpc.insecure_channel(demo.target) as channel:
        call = channel.stream_stream("/expertd.v1.Experts/ForwardStream")
        good = pb.ForwardRequest(id=7, layer=0, hidden_states=X).SerializeToString()
        replies = call(iter([good, b"\xff\xff", good]))
        assert pb.ForwardResponse.FromString(next(replies)).id == 7
        with pytest.raises(grpc.RpcError, match="not a valid") as failure:
            next(replies)
        assert failure.value.code() == INVALID
