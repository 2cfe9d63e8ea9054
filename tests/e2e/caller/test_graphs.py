"""Calls that are queued in a CUDA stream, captured in a CUDA graph, or compiled."""

import concurrent.futures
import threading
import time
import types

import expertd
import pytest
import torch
import transformers
from checkpoints import random_model
from programs import Server
from remote_models import TOKENS, load, serve
from tools import free_ports

pytestmark = pytest.mark.usefixtures("_fresh_compiler")


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def _gpu(device):
    if device != "cuda":
        pytest.skip("it needs a GPU")


@pytest.fixture(scope="module")
def server():
    with Server("--demo", "--device=cpu") as server:
        yield server


def tokens(count, device):
    return torch.randn(count, 256, device=device).bfloat16()


def routes(count, device):
    ids = torch.randint(-1, 16, (count, 3), device=device)
    return {"topk_ids": ids, "topk_weights": torch.rand(count, 3, device=device)}


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return graph, output


def test_a_queued_call_has_the_bits_of_a_blocking_one(server, device):
    client = expertd.Client(server.target)
    for count in (0, 1, 5, 700):
        x, given = tokens(2 * count, device)[::2], routes(count, device)
        for options in ({}, given | {"routed_only": True, "output_dtype": torch.float32}):
            queued, expected = client.enqueue(1, x, **options), client.forward(1, x, **options)
            assert queued.dtype == expected.dtype
            assert torch.equal(queued, expected)
    client.check()


@pytest.mark.usefixtures("_gpu")
def test_a_queued_call_that_fails_gives_nan_and_any_thread_can_ask_why(server):
    client, x = expertd.Client(server.target), tokens(3, "cuda")
    assert client.enqueue(9, x).isnan().all()
    assert client.enqueue(0, x).isnan().all()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(client.check).exception(), expertd.NotFoundError)
        assert torch.equal(pool.submit(client.enqueue, 0, x).result(), client.forward(0, x))
    with pytest.raises(expertd.InvalidArgumentError, match="topk_ids: a queued call needs"):
        client.enqueue(0, x, **routes(3, "cpu"))


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("count", [2, 300])
def test_a_thousand_replays_follow_their_inputs(server, count):
    client, x, given = expertd.Client(server.target), tokens(count, "cuda"), routes(count, "cuda")

    def two_layers():
        return client.forward(1, x + client.forward(0, x, **given))

    graph, output = captured(two_layers)
    for _ in range(2000 // count):
        x.normal_()
        given["topk_ids"].random_(-1, 16)
        graph.replay()
        assert torch.equal(output, two_layers())
    client.check()


@pytest.mark.usefixtures("_gpu")
def test_a_server_killed_during_replays_gives_an_error_within_the_deadline():
    with Server("--demo", "--device=cpu") as server:
        client = expertd.Client(server.target, timeout=1, connect_timeout=1)
        x = tokens(4, "cuda")
        graph, output = captured(lambda: [client.forward(i % 4, x) for i in range(48)][-1])
        killer = threading.Timer(0.3, server.kill)
        killer.start()
        while True:
            start = time.monotonic()
            graph.replay()
            if output.isnan().all():
                break
        assert time.monotonic() - start < 2
        killer.join()
        with pytest.raises((expertd.DeadlineExceededError, expertd.UnavailableError)):
            client.check()


def test_a_thread_learns_of_its_failure_even_if_another_has_checked_first(server):
    failures = [None, None, expertd.NotFoundError("layer 9")]

    def take_failure():
        if failure := failures.pop():
            raise failure

    client = expertd.Client(server.target)
    caller = client._connection.thread_caller()
    caller.native = types.SimpleNamespace(check=take_failure)
    client._connection.captured_callers.add(caller)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(client.check).exception(), expertd.NotFoundError)
    with pytest.raises(expertd.NotFoundError):
        caller.check()
    caller.check()


def test_a_call_compiles_into_one_graph_and_still_raises(server, device):
    client = expertd.Client(server.target)

    def block(layer, x, out):
        client.forward(layer, 2 * x, out=out)
        return out + client.forward(1, x, **given, routed_only=True)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for count in (3, 5, 8):
        x, given = tokens(count, device), routes(count, device)
        out = torch.empty(count, 256, device=device)
        assert torch.equal(compiled(0, x, out), block(0, x, out))
    with pytest.raises(expertd.NotFoundError):
        compiled(9, x, out)


def test_a_call_cannot_be_exported(server):
    client = expertd.Client(server.target)

    class Block(torch.nn.Module):
        def forward(self, x):
            return client.forward(0, x)

    with pytest.raises(Exception, match="cannot hold a connection"):
        torch.export.export(Block(), (tokens(3, "cpu"),), strict=True)


def test_a_backward_pass_through_a_compiled_call_raises(server, device):
    client, x = expertd.Client(server.target), tokens(3, device).requires_grad_()
    block = torch.compile(lambda x: x + client.forward(0, x), fullgraph=True, backend="aot_eager")
    with torch.enable_grad():
        output = block(x).sum()
    with pytest.raises(NotImplementedError, match="no gradients"):
        output.backward()


def test_a_model_compiles_into_one_graph(mixtral, device):
    model, inputs = load(*mixtral).to(device), TOKENS.to(device)
    expected = model(inputs, use_cache=False).logits
    whole = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(whole(inputs, use_cache=False).logits, expected)
    model.model.layers[1].compile(fullgraph=True, backend="eager")
    assert torch.equal(model(inputs, use_cache=False).logits, expected)


@pytest.mark.usefixtures("_gpu")
def test_generation_in_cuda_graphs_has_the_same_logits_and_raises_after_a_failure(tmp_path):
    random_model("mixtral").save_pretrained(tmp_path)

    def logits(model, **compiling):
        options = {"max_new_tokens": 12, "min_new_tokens": 12, "cache_implementation": "static"}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(TOKENS.cuda(), **options, **outputs, **compiling).logits)

    with serve(tmp_path) as server:
        model = load(tmp_path, expertd.Client(server.target, timeout=1)).cuda()
        graphs = {"compile_config": transformers.CompileConfig(fullgraph=True)}
        compiled = logits(model, **graphs)
        assert torch.equal(logits(model, **graphs), compiled)
        torch.testing.assert_close(
            compiled[1], logits(model, disable_compile=True)[1], atol=0.05, rtol=0
        )

        def kill_after_some_replays(tokens, _scores, **_):
            if tokens.shape[1] == TOKENS.shape[1] + 6:
                server.kill()
            return torch.zeros(len(tokens), dtype=torch.bool, device="cuda")

        with pytest.raises(expertd.Error):
            logits(model, **graphs, stopping_criteria=[kill_after_some_replays])


def test_a_pass_has_the_bits_of_blocking_calls_and_raises_their_errors(device, tmp_path):
    random_model("mixtral").save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        client = expertd.Client(server.target, connect_timeout=0.5)
        model, seen = load(tmp_path, client).to(device), []
        block = model.model.layers[1].mlp
        block.register_forward_hook(lambda _, inputs, output: seen.append((*inputs, output)))
        model(TOKENS.to(device))
        ((x, output),) = seen
        assert torch.equal(output, client.forward(1, x))
    for call in (lambda: model(TOKENS.to(device)), lambda: block(x)):
        with pytest.raises(expertd.UnavailableError):
            call()


def test_a_model_rides_out_its_only_servers_restart(mixtral, device):
    folder, (port,) = mixtral[0], free_ports(1)
    with serve(folder, f"--listen=127.0.0.1:{port}") as server:
        model = load(folder, server.target).to(device)
        expected = model(TOKENS.to(device)).logits
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pending = pool.submit(torch.no_grad()(model), TOKENS.to(device))
        time.sleep(2.5)  # Longer than a plain client's connect_timeout.
        with serve(folder, f"--listen=127.0.0.1:{port}"):
            assert torch.equal(pending.result().logits, expected)
