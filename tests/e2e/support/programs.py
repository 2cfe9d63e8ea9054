"""Runs the built programs as a user would."""

import csv
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[3]
BIN = Path(os.environ.get("EXPERTD_BIN", ROOT / "build/bin"))
ANY_PORTS = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]


def run(program, *arguments):
    return subprocess.run(
        [BIN / program, *arguments], capture_output=True, text=True, timeout=120, check=False
    )


def refusal(program, *arguments):
    """The one line that a failing program must print."""
    result = run(program, *arguments)
    assert result.returncode == 1, result
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def strip(model, out):
    result = run("expertctl", "strip", model, out)
    assert result.returncode == 0, result.stderr
    return Path(out)


def status_bytes(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def peak_bytes(pid):
    """The most memory that the process has had resident."""
    return status_bytes(pid, "VmHWM")


def resident_bytes(process):
    return status_bytes(process.pid, "VmRSS")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)
    return result


class Load:
    """`expertctl load`, in the background of a `with` block."""

    def __init__(self, *flags, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._csv = Path(self._folder.name, "table")
        self._log = Path(self._folder.name, "log")
        command = [BIN / "expertctl", "load", f"--csv={self._csv}", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def running(self):
        return self.process.poll() is None

    def log(self):
        return self._log.read_text()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def finish(self, may_fail_with=()):
        """The rows of its table."""
        self.process.wait(timeout=120)
        log = self.log()
        codes = set(re.findall(r"failed with (\w+)", log))
        assert codes <= set(may_fail_with), log
        assert self.process.returncode == (1 if codes else 0), log
        rows = csv.DictReader(self._csv.read_text().splitlines())
        return [{name: int(value or 0) for name, value in row.items()} for row in rows]


class Server:
    """An expertd process that is ready, and is stopped at the end of a `with` block."""

    def __init__(self, *flags, prefix=()):
        """`prefix` is a command that replaces itself by the program, as prlimit does."""
        self.exit_status = 0  # The one expected.
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        with open(self.folder / "log", "w") as log:
            command = [*prefix, BIN / "expertd", *ANY_PORTS, "--queue_mib=256", *flags]
            self.process = subprocess.Popen(command, stderr=log)
        deadline = time.monotonic() + 300
        pattern = r"ready on (\S+), with (?:metrics at (\S+)|no metrics port)\n"
        while not (ready := re.search(pattern, self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(f"the server did not start:\n{self.log()}")
            time.sleep(0.01)
        self.target, self.metrics_url = ready.groups()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            assert self.process.wait(timeout=20) == self.exit_status, self.log()
        finally:
            self.process.kill()
            self._folder.cleanup()

    def log(self):
        return (self.folder / "log").read_text()

    @property
    def health_target(self):
        return re.search(r"health on (\S+)", self.log())[1]

    def is_serving(self, service=""):
        """What a probe of --health_listen finds."""
        # Here, since the tests with vLLM run without them.
        import grpc
        from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
        from grpc_health.v1.health_pb2_grpc import HealthStub

        with grpc.insecure_channel(self.health_target) as channel:
            reply = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=10)
        return reply.status == HealthCheckResponse.SERVING

    def kill(self):
        self.process.kill()
        self.exit_status = self.process.wait()

    def metrics(self):
        """Each sample's value, by its name and then its labels' values."""
        with urllib.request.urlopen(self.metrics_url) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    def metric(self, *key):
        return self.metrics()[key]

    def describe(self):
        result = run("expertctl", "describe", f"--target={self.target}")
        assert result.returncode == 0, result.stderr
        return dict(re.findall(r"(\w+): +(.*)", result.stdout))

    def forward_arguments(self, layer, tensors):
        save_file({name: t.contiguous() for name, t in tensors.items()}, self.folder / "in")
        files = [f"--input={self.folder}/in", f"--output={self.folder}/out"]
        return ["forward", f"--target={self.target}", f"--layer={layer}", *files]

    def forward(self, layer, *flags, **tensors):
        """The tensors that `expertctl forward` writes."""
        result = run("expertctl", *self.forward_arguments(layer, tensors), *flags)
        assert result.returncode == 0, result.stderr
        return load_file(self.folder / "out")
