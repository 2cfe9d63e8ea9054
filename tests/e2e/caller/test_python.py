"""The Python package's client, against what `expertctl forward` gives."""

import concurrent.futures
import contextlib
import gc
import pickle
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import expertd
import numpy as np
import pytest
import torch
from certificates import new_authority, tls
from programs import ROOT, Server, eventually, run
from tools import free_ports

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def tokens(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_same(actual, expected, device="cpu"):
    assert (actual.device.type, actual.dtype) == (device, expected.dtype)
    assert torch.equal(actual.cpu(), expected)


def python(server, script):
    """What a new interpreter prints, given a `client` and an array `x`. It must end quietly."""
    start = "import expertd, numpy, os, signal, sys, threading, time\n"
    start += f"client = expertd.Client({server.target!r})\nx = numpy.ones((1, 256), 'float32')\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@contextlib.contextmanager
def stopped(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: "State:\tT" in Path(f"/proc/{server.process.pid}/status").read_text())
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.fixture
def remote(demo):
    """For tests that run with the tensors on each device."""
    return expertd.Client(demo.target)


@pytest.fixture(scope="module")
def server():
    with Server("--demo", "--device=cpu") as server:
        yield server


@pytest.fixture
def client(server):
    return expertd.Client(server.target)


def test_describe_and_the_version(server, client):
    info = client.describe()
    assert (info.layers, info.hidden_size, info.top_k) == ([0, 1, 2, 3], 256, 4)
    assert info.compute_dtype == "bfloat16"
    assert info.fingerprint == server.describe()["fingerprint"]
    assert info.weight_bytes == int(server.describe()["weight_bytes"])
    assert [(s.address, s.error) for s in info.servers] == [(server.target, None)]
    assert info.version == expertd.__version__ == run("expertd", "--version").stdout.split()[1]


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 256), (1500, 256)])
def test_tensors_keep_their_shape_dtype_and_device(demo, remote, device, dtype, shape):
    x = tokens(*shape, dtype=dtype)
    expected = demo.forward(1, hidden_states=x)["output"]
    assert_same(remote.forward(1, x.to(device)), expected, device)
    assert_same(remote.submit(1, x.to(device)).wait(), expected, device)


def test_views_and_parameters(remote, device):
    x = tokens(6, 4, 256)
    expected = remote.forward(0, x)
    x = x.to(device)
    assert_same(remote.forward(0, x.transpose(0, 1)), expected.transpose(0, 1), device)
    assert_same(remote.forward(0, x[1:, ::2]), expected[1:, ::2], device)
    assert_same(remote.forward(0, x[2:]), expected[2:], device)
    assert_same(remote.forward(0, x[0, 0].expand(3, 256)), expected[0, 0].expand(3, 256), device)
    assert_same(remote.forward(0, torch.nn.Parameter(x)), expected, device)


IDS = torch.tensor([[3, 5], [-1, 0], [15, 15]])
FORMS = {
    "logits": {"router_logits": tokens(3, 16, dtype=F32)},
    "logits_and_ids": {"router_logits": tokens(3, 16), "topk_ids": IDS.abs().int()},
    "routes": {"topk_ids": IDS, "topk_weights": tokens(3, 2, dtype=F32)},
    "fp8": {
        "hidden_states": tokens(3, 256, dtype=torch.float8_e4m3fn),
        "hidden_scales": tokens(3, 2, dtype=F32),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_request_forms_and_the_routes_used(demo, remote, device, form):
    inputs = {"hidden_states": tokens(3, 256)} | FORMS[form]
    expected = demo.forward(2, "--return_routing", **inputs)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    assert_same(remote.forward(2, **inputs), expected["output"], device)
    ids, weights = remote.submit(2, **inputs, return_routes=True).routes()
    assert_same(ids, expected["topk_ids"], device)
    assert_same(weights, expected["topk_weights"], device)


def test_routed_only_with_routes_from_the_host(demo, remote, device):
    x, weights = tokens(3, 256), tokens(3, 2, dtype=F32)
    expected = demo.forward(0, "--routed_only", hidden_states=x, topk_ids=IDS, topk_weights=weights)
    y = remote.forward(0, x.to(device), topk_ids=IDS.numpy(), topk_weights=weights, routed_only=1)
    assert_same(y, expected["output"], device)


def test_out_and_output_dtype(demo, remote, device):
    x = tokens(5, 256)
    expected = demo.forward(0, "--output_dtype=F32", hidden_states=x)["output"]
    x, out = x.to(device), torch.empty(5, 256, device=device)
    assert_same(remote.forward(0, x, output_dtype=F32), expected, device)
    assert remote.forward(0, x, out=out) is out
    assert_same(out, expected, device)
    assert remote.submit(0, x, out=x).wait() is x
    assert_same(x, expected.to(BF16), device)


def test_threads_on_their_own_streams_get_their_own_results(remote, device):
    def work(count):
        x = tokens(count, 256)
        expected = [remote.forward(0, x * scale) for scale in range(20)]
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            x, results = x.to(device), []
            for scale in range(20):
                if device == "cuda":
                    torch.cuda._sleep(2_000_000)  # The input is still to come when the call begins.
                results.append(remote.forward(0, x * scale) * 2)
            assert_same(torch.stack(results), torch.stack(expected) * 2, device)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 3, 4]))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_arrays(client, dtype):
    x = tokens(4, 3, 256, dtype=dtype)
    expected, array = client.forward(0, x).numpy(), x.numpy()
    array.flags.writeable = False
    np.testing.assert_array_equal(client.forward(0, array), expected, strict=True)
    np.testing.assert_array_equal(client.forward(0, np.asfortranarray(array)), expected)
    out = np.empty_like(expected)
    call = client.submit(np.int64(0), array[::-1], out=out, return_routes=True)
    assert call.wait() is out
    np.testing.assert_array_equal(out, expected[::-1])
    assert [(a.shape, a.dtype) for a in call.routes()] == [((4, 3, 4), "i4"), ((4, 3, 4), "f4")]
    assert client.forward(0, array, output_dtype="float32").dtype == np.float32


def test_a_partial_sum_must_be_asked_for_and_is_float32():
    with Server("--demo", "--device=cpu", "--experts=0-7") as half:
        client, x = expertd.Client(half.target, connect_timeout=0.5), tokens(2, 256)
        expected = half.forward(0, "--allow_partial", hidden_states=x)["output"]
        assert_same(client.forward(0, x, allow_partial=True), expected)
        with pytest.raises(expertd.Error, match=r"allow_partial.*0-7"):
            client.forward(0, x)


X = tokens(2, 256)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"layer": 9}, LookupError, "NOT_FOUND.*0-3"),
        ({"layer": 2**40}, ValueError, "layer"),
        ({"hidden_states": X[:, :100]}, ValueError, "256.*100"),
        ({"hidden_states": X[0, 0]}, ValueError, "hidden_states"),
        ({"hidden_states": X.double()}, ValueError, "hidden_states.*float64"),
        ({"hidden_states": X.to("meta")}, ValueError, "hidden_states.*meta"),
        ({"hidden_states": X.to_sparse()}, ValueError, "hidden_states.*sparse"),
        ({"hidden_states": np.ones((2, 256), ">f4")}, ValueError, "hidden_states.*>f4"),
        ({"hidden_states": np.ones((2, 256), "i4")}, ValueError, "hidden_states.*I32"),
        ({"hidden_states": [[0.0] * 256]}, TypeError, "hidden_states.*list"),
        ({"router_input": X[:1]}, ValueError, "router_input"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype"),
        ({"output_dtype": F32, "out": X.clone()}, ValueError, "output_dtype"),
        ({"out": torch.empty(1, 256)}, ValueError, r"output.*\[1, 256\]"),
        ({"out": torch.empty(2, 255)}, ValueError, r"output.*\[2, 255\]"),
        ({"out": torch.empty(256, 2).T}, ValueError, "out.*contiguous"),
        ({"out": np.empty((2, 256), "f4")}, TypeError, "out.*ndarray"),
    ],
)
def test_bad_arguments_raise_ordinary_exceptions(client, arguments, kind, words):
    arguments = {"layer": 0, "hidden_states": X} | arguments
    with pytest.raises(kind, match=words):
        client.forward(**arguments)
    with pytest.raises(kind, match=words):
        client.submit(**arguments).wait()


def test_no_server_or_another_model(server):
    target = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(ConnectionError, match=target) as raised:
        expertd.Client(target, connect_timeout=0.1).describe()
    assert pickle.loads(pickle.dumps(raised.value)).code == expertd.StatusCode.UNAVAILABLE
    with pytest.raises(expertd.Error) as raised:
        expertd.Client(server.target, fingerprint="other").forward(0, X)
    assert pickle.loads(pickle.dumps(raised.value)).code == expertd.StatusCode.FAILED_PRECONDITION
    with pytest.raises(ValueError, match="timeout"):
        expertd.Client(timeout=float("nan"))


def test_a_silent_server_times_out(server):
    client = expertd.Client(server.target, timeout=1)
    client.describe()
    with stopped(server), pytest.raises(TimeoutError, match="1000 ms"):
        client.forward(0, X)


def test_mutual_tls(tmp_path):
    files = new_authority(tmp_path / "tls")
    with Server("--demo", "--device=cpu", *tls(files, "server")) as server:
        client = expertd.Client(
            server.target,
            tls_cert=files / "client.crt",
            tls_key=files / "client.key",
            tls_ca=files / "ca.crt",
            tls_server_name="localhost",
        )
        assert client.forward(0, X).isfinite().all()


def test_pending_calls_hold_their_buffers_and_can_be_cancelled_or_dropped(server, client):
    expected, x = client.forward(0, tokens(3000, 256)), tokens(3000, 256)
    held = weakref.ref(x)
    with stopped(server):
        kept, cancelled = client.submit(0, x), client.submit(0, X)
        client.submit(0, x)
        del x
        gc.collect()
        assert held() is not None
        assert not kept.done()
        cancelled.cancel()
        with pytest.raises(expertd.Error, match="CANCELLED"):
            cancelled.wait()
    assert_same(kept.wait(), expected)
    assert kept.done()
    assert 0 < kept.stats().compute_seconds < kept.stats().round_trip_seconds
    del kept
    assert held() is None


def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(server):
    began = time.monotonic()
    script = f"""
        expected = client.forward(0, x)
        for wait in [lambda: client.forward(0, x), lambda: client.submit(0, x).wait()]:
            os.kill({server.process.pid}, signal.SIGSTOP)
            time.sleep(0.1)
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                wait()
            except KeyboardInterrupt:
                print("interrupted")
            finally:
                os.kill({server.process.pid}, signal.SIGCONT)
        assert (client.forward(0, x) == expected).all()
    """
    assert python(server, script).split() == ["interrupted"] * 2
    assert time.monotonic() - began < 8


def test_a_fork_works_before_the_first_call_and_is_refused_after_it(server):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        for _ in range(2):
            if os.fork() == 0:
                try:
                    print(client.forward(0, x).shape)
                except expertd.Error as error:
                    print(error)
                sys.exit()
            assert os.wait()[1] == 0
            client.forward(0, x)
            pending = client.submit(0, x.repeat(2000, 0))
        pending.wait()
    """
    before, after = python(server, script).splitlines()
    assert before == "(1, 256)"
    assert after.startswith("FAILED_PRECONDITION: this process was forked")


def test_arrays_need_no_torch_and_exit_is_quiet_with_calls_under_way(server):
    script = """
        def work():
            while True:
                client.forward(0, x)
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        client.forward(0, x)
        pending = client.submit(0, x.repeat(2000, 0))
        print({"torch", "transformers", "grpc"} & set(sys.modules))
    """
    assert python(server, script) == "set()\n"


def test_generated_stubs_import_beside_the_package(pb):
    assert pb.__name__ == "expertd.v1.expertd_pb2"
    assert expertd.v1.expertd_pb2 is pb


def test_the_benchmark_prints_a_row_for_each_kind_and_size(demo, device):
    flags = [f"--target={demo.target}", "--tokens=1,8", f"--kinds=numpy,{device}", "--seconds=0.05"]
    flags += ["--routes", "--calls=2"]
    table = subprocess.check_output([sys.executable, ROOT / "bench/python_call.py", *flags])
    rows = [line.split(",") for line in table.decode().splitlines()[1:]]
    assert [row[:2] for row in rows] == [[k, t] for t in "18" for k in ["numpy", device]]
    assert all(float(row[3]) > 0 for row in rows)
