"""A call has no derivative, and autograd must never go on as if it had."""

import expertd
import pytest
import torch
from checkpoints import random_model, random_tokens
from programs import Server
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

CALLS = {
    "forward": lambda client, **inputs: client.forward(0, **inputs),
    "submit": lambda client, **inputs: client.submit(0, **inputs).wait(),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def refused():
    return pytest.raises(NotImplementedError, match="no gradients")


@pytest.fixture
def client(demo):
    return expertd.Client(demo.target)


@pytest.fixture
def x(device):
    return random_tokens(3, 256, torch.float32).to(device)


@each_call
@pytest.mark.parametrize(
    "name", ["hidden_states", "router_logits", "topk_weights", "hidden_scales"]
)
def test_backward_to_any_input_raises(client, x, call, name):
    others = {
        "hidden_states": {},
        "router_logits": {"router_logits": x[:, :16].clone()},
        "topk_weights": {"topk_ids": torch.tensor([[0, 1]] * 3), "topk_weights": x[:, :2].clone()},
        "hidden_scales": {
            "hidden_states": x.to(torch.float8_e4m3fn),
            "hidden_scales": x[:, :2].abs(),
        },
    }
    inputs = {"hidden_states": x} | others[name]
    expected = call(client, **inputs)
    assert not expected.requires_grad
    source = inputs[name].requires_grad_()
    y = call(client, **inputs)
    assert torch.equal(y, expected)
    with refused():
        torch.autograd.grad(source.sum() + y.sum(), source)
    with torch.no_grad():
        assert not call(client, **inputs).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_mode_at_submit_decides_for_the_output_and_the_routes(client, x, mode):
    pending = client.submit(0, x.requires_grad_(), return_routes=True)
    with mode():
        results = [pending.wait(), pending.routes()[1]]
    for result in results:
        with refused():
            (x.sum() + result.sum()).backward()


@each_call
def test_out_over_a_saved_tensor_makes_backward_raise(client, x, call):
    weight, saved = torch.ones_like(x, requires_grad=True), x.clone()
    loss = (weight * saved).sum()
    call(client, hidden_states=x[:2], out=saved[:2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_marked_even_if_nobody_waits(client, x):
    if x.is_cuda:
        pytest.skip("on a GPU, only `wait` writes to `out`")
    weight, out = torch.ones_like(x, requires_grad=True), x.clone()
    loss = (weight * out).sum()
    client.submit(0, weight, out=out).stats()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with refused():
        (weight + out).sum().backward()


@each_call
def test_out_joins_the_graph_and_can_be_used_again(client, x, call):
    expected, buffer = call(client, hidden_states=x), x.new_zeros(2, *x.shape)
    x.requires_grad_()
    for half in (0, 1, 0):
        call(client, hidden_states=x, out=buffer[half])
    assert torch.equal(buffer, expected.expand_as(buffer))
    with refused():
        (x + buffer).sum().backward()
    doubled = x * 2
    with torch.no_grad():
        call(client, hidden_states=doubled, out=doubled)
    with refused():
        doubled.sum().backward()
    for leaf in (x, x[:]):
        with pytest.raises(ValueError, match="needs no gradient"):
            call(client, hidden_states=x, out=leaf)


@each_call
def test_forward_mode_and_function_transforms_raise(client, x, call):
    def block(x):
        return x + call(client, hidden_states=x)

    expected = block(x)
    with forward_ad.dual_level():
        assert torch.equal(block(x), expected)
        dual = forward_ad.make_dual(x.clone(), torch.ones_like(x))
        with refused():
            block(dual)
        with refused():
            call(client, hidden_states=x, out=dual)
    for transformed in (
        torch.func.grad(lambda x: block(x).sum()),
        torch.func.vmap(block),
        lambda x: torch.func.jvp(block, (x,), (x,)),
    ):
        with refused():
            transformed(x)


def test_backward_to_the_router_input_of_gemma4_raises(device, tmp_path):
    random_model("gemma4_text").save_pretrained(tmp_path)
    with Server(f"--model={tmp_path}", "--device=cpu") as server:
        layer = expertd.from_pretrained(tmp_path, server.target).model.layers[1]
        x = random_tokens(3).to(device)
        router_input = x.clone().requires_grad_()
        _, weights, ids = layer.router(router_input)
        with refused():
            (router_input + layer.experts(x, ids, weights)).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace", [torch.jit._trace.trace, lambda block, x: make_fx(block)(x)], ids=["jit", "fx"]
)
def test_a_trace_is_refused(client, x, trace):
    for block in (lambda x: client.forward(0, x), lambda x: client.forward(0, x, out=x.clone())):
        with pytest.raises(NotImplementedError, match="cannot record"):
            trace(block, x)
