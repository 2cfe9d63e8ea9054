"""--device=auto takes the CPU where there is no supported GPU, and never hides a broken one."""

import os
import subprocess
from pathlib import Path

import pytest
from programs import ANY_PORTS, BIN

NO_DEVICE = 100
STUB_LIBRARY = 34
DRIVER_MISMATCH = 803
UNKNOWN = 999


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """A folder with the mock as `working/libcuda.so.1`, and an empty file under `damaged`."""
    if b"built without the CUDA Toolkit" in (BIN / "expertd").read_bytes():
        pytest.skip("this build has no CUDA backend")
    folder = tmp_path_factory.mktemp("drivers")
    for name in "working", "damaged":
        (folder / name).mkdir()
    (folder / "damaged/libcuda.so.1").touch()
    source = Path(__file__).with_name("mock_libcuda.c")
    command = ["cc", "-shared", "-fPIC", source, "-o", folder / "working/libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder


def with_device_node(node):
    """The start of a command that runs a program with, or without, a /dev/nvidia0."""
    if bool(list(Path("/dev").glob("nvidia[0-9]*"))) == node:
        return []
    setup = "mount -t tmpfs none /dev" + (" && touch /dev/nvidia0" if node else "")
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", setup + ' && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("a private /dev needs user namespaces")
    return prefix


def start(drivers, *flags, driver="working", node=None, visible=None, **mock):
    """Gives a new server's log up to where it is ready, and its exit status if it never is."""
    settings = {"init": 0, "version": 13000, "cards": "9"} | mock
    env = os.environ | {f"MOCK_{name.upper()}": str(value) for name, value in settings.items()}
    env["LD_LIBRARY_PATH"] = str(drivers / driver)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if visible is not None:
        env["CUDA_VISIBLE_DEVICES"] = visible
    prefix = [] if node is None else with_device_node(node)
    command = [*prefix, BIN / "expertd", "--demo", *ANY_PORTS, "--queue_mib=256", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        log = ""
        for line in process.stderr:
            log += line
            if "ready on" in line:
                process.kill()
                return log, None
        return log, process.wait()


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"init": UNKNOWN}, "cuInit failed with error 999: mock failure"),
        ({"init": DRIVER_MISMATCH}, "cuInit failed with error 803"),
        ({"version": 12040}, "too old: it supports CUDA 12.4"),
        ({}, "CUDA failed to open the GPU"),
        ({"cards": "89"}, "name the mock card 1 first in CUDA_VISIBLE_DEVICES"),
        ({"init": NO_DEVICE, "node": True}, "exists, but CUDA sees no device"),
        ({"init": STUB_LIBRARY, "node": True}, "exists, but libcuda.so.1 is only a stub"),
        ({"driver": "damaged", "node": True}, "exists, but no NVIDIA driver"),
    ],
)
def test_a_broken_gpu_stops_the_start(drivers, machine, cause):
    log, status = start(drivers, **machine)
    assert status == 1, log
    assert cause in log
    assert "--device=cpu" in log
    assert start(drivers, "--device=cpu", **machine)[1] is None


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"driver": "damaged", "node": False}, "no NVIDIA driver"),
        ({"init": NO_DEVICE, "node": False}, "CUDA sees no device"),
        ({"init": STUB_LIBRARY, "node": False}, "only a stub"),
        ({"init": NO_DEVICE, "visible": ""}, "CUDA_VISIBLE_DEVICES hides"),
        ({"init": UNKNOWN, "visible": "-1"}, "CUDA_VISIBLE_DEVICES hides"),
        ({"cards": "8"}, "compute capability 8.0"),
        ({"cards": "77", "version": 12040}, "compute capability 7.0"),
    ],
)
def test_without_a_supported_gpu_the_cpu_serves(drivers, machine, reason):
    log, status = start(drivers, **machine)
    assert status is None, log
    assert " on cpu: " in log
    assert reason in log
    log, status = start(drivers, "--device=cuda", **machine)
    assert status == 1
    assert reason in log
