"""Finds and runs the outside programs that scripts/test installs."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd/tools"
INSTALLED = ["grpcurl/bin", "kubernetes/bin", "perf_analyzer/bin", "prometheus/usr/bin"]
FOLDERS = [*(TOOLS / folder for folder in INSTALLED), *os.get_exec_path()]
PERF_ANALYZER_LIBRARIES = TOOLS / "perf_analyzer/nvidia/cuda_runtime/lib"


def lacking(what):
    """Skips the test, or fails it if EXPERTD_REQUIRE_TOOLS is set."""
    stop = pytest.fail if "EXPERTD_REQUIRE_TOOLS" in os.environ else pytest.skip
    stop(f"{what} is not installed: see docs/developing.md")


def find(tool):
    return shutil.which(tool, path=os.pathsep.join(map(str, FOLDERS))) or lacking(tool)


def attempt(tool, *arguments, stdin=""):
    command = [find(tool), *arguments]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=120, check=False
    )


def output(tool, *arguments, stdin=""):
    """What a tool prints. It must succeed."""
    result = attempt(tool, *arguments, stdin=stdin)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


@contextlib.contextmanager
def daemon(folder, tool, *arguments, ready=lambda: True):
    """Runs a tool in `folder` during a `with` block, which begins once `ready()` is true."""
    log = folder / f"{tool}.log"
    with log.open("w") as file:
        process = subprocess.Popen([find(tool), *arguments], cwd=folder, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not ready():
            assert process.poll() is None, log.read_text()[-4000:]
            assert time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.3)
        yield
    finally:
        process.kill()
        process.wait()
