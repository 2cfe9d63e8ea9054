"""Runs the built programs as a user would."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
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


class Server:
    """An expertd process that is ready, and is stopped at the end of a `with` block."""

    def __init__(self, *flags):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        with open(self.folder / "log", "w") as log:
            command = [BIN / "expertd", *ANY_PORTS, "--queue_mib=256", *flags]
            self.process = subprocess.Popen(command, stderr=log)
        deadline = time.monotonic() + 300
        while not (ready := re.search(r"ready on (\S+), with metrics at (\S+)\n", self.log())):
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
            assert self.process.wait(timeout=20) == 0, self.log()
        finally:
            self.process.kill()
            self._folder.cleanup()

    def log(self):
        return (self.folder / "log").read_text()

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
