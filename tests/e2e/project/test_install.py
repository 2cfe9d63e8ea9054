"""What is installed works outside the checkout: the programs, the library and the package."""

import os
import re
import subprocess
import sys
import sysconfig

import programs
import pytest
import torch
from programs import ROOT, Server

BUILD = ROOT / "build"
PYTHON_EXAMPLE = ROOT / "examples/python/forward.py"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def attempt(folder, *command):
    return subprocess.run(
        command, cwd=folder, env=CLEAN, capture_output=True, text=True, timeout=1200, check=False
    )


def output(folder, *command):
    result = attempt(folder, *command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def environment_with(folder, *requirements):
    """The interpreter of a new virtual environment."""
    python = folder / "venv/bin/python"
    output(folder, sys.executable, "-m", "venv", "venv")
    output(folder, python, "-m", "pip", "install", "--no-compile", *requirements)
    return python


def check_example(server, printed):
    x = torch.arange(4 * 256).reshape(4, 256) % 17 / 8 - 1
    expected = {
        str(layer): server.forward(layer, hidden_states=x)["output"].abs().mean().item()
        for layer in range(4)
    }
    sizes = {layer: float(size) for layer, size in re.findall(r"layer (\d): (.*)", printed)}
    assert sizes == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the installation, so that no path in it can be absolute."""
    folder = tmp_path_factory.mktemp("installed")
    output(folder, "cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


@pytest.fixture
def server(prefix, monkeypatch, tmp_path):
    """The installed server, called through the installed expertctl."""
    monkeypatch.setattr(programs, "BIN", prefix / "bin")
    monkeypatch.chdir(tmp_path)
    with Server("--demo", "--device=cpu") as server:
        yield server


@pytest.fixture(scope="module")
def wheel_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(folder, ROOT / "scripts/wheel", "dist", sys.executable)
    return environment_with(folder, *folder.glob("dist/*manylinux*.whl"))


def test_another_project_needs_only_the_installed_library(prefix, server, tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ["absl", "gRPC", "Protobuf"]]
    output(tmp_path, "cmake", ROOT / "examples/cpp", f"-DCMAKE_PREFIX_PATH={prefix}", *hidden)
    output(tmp_path, "cmake", "--build", ".")
    check_example(server, output(tmp_path, tmp_path / "forward", server.target))

    (library,) = prefix.glob("lib*/libexpertd_client.so")
    exports = output(tmp_path, "nm", "-DC", "--defined-only", "--format=just-symbols", library)
    assert {name.partition("::")[0] for name in exports.splitlines()} == {"expertd"}


def test_the_client_needs_none_of_the_servers_packages(tmp_path):
    names = ["CUDAToolkit", "GTest", "hwy", "prometheus-cpp", "spdlog"]
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in names]
    output(tmp_path, "cmake", ROOT, "-DEXPERTD_SERVER=OFF", *hidden)
    assert "expertctl" in output(tmp_path, "cmake", "--build", ".", "--target", "help")


def test_without_grpc_the_packages_to_install_are_named(tmp_path):
    flags = ["--no-deps", "--no-build-isolation", "--config-settings"]
    hidden = "cmake.define.CMAKE_DISABLE_FIND_PACKAGE_gRPC=ON"
    result = attempt(tmp_path, sys.executable, "-m", "pip", "wheel", ROOT, *flags, hidden)
    assert result.returncode != 0
    assert re.search(r"apt-get install.*libgrpc\+\+-dev", result.stdout + result.stderr)


def test_the_python_example_runs_from_a_wheel(wheel_python, server, tmp_path):
    check_example(server, output(tmp_path, wheel_python, PYTHON_EXAMPLE, server.target))


@pytest.mark.parametrize("order", ["expertd, grpc, torch", "torch, grpc, expertd"])
def test_a_wheel_uses_its_own_libraries_beside_torch_and_grpcio(wheel_python, server, order):
    script = f"""if True:
        import sys
        sys.path.append({sysconfig.get_path("purelib")!r})
        import {order}
        client = expertd.Client({server.target!r})
        channel = grpc.insecure_channel({server.target!r})
        for _ in range(2):
            assert channel.unary_unary("/expertd.v1.Experts/Describe")(b"", timeout=30)
            assert client.forward(0, torch.ones(2, 256).bfloat16()).isfinite().all()
        print(open("/proc/self/maps").read())
    """
    libraries = re.findall(
        r"/\S*/lib(?:grpc|absl|protobuf)\S*", output(".", wheel_python, "-c", script)
    )
    assert {os.path.basename(os.path.dirname(path)) for path in libraries} == {"expertd.libs"}


@pytest.mark.skipif("EXPERTD_LARGE_TESTS" not in os.environ, reason="it compiles the client again")
def test_the_last_commit_installs_from_a_git_url(server, tmp_path):
    python = environment_with(tmp_path, f"git+{ROOT.as_uri()}")
    check_example(server, output(tmp_path, python, PYTHON_EXAMPLE, server.target))
