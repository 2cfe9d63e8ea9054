"""Ctrl-C, in each of the package's waits."""

import os
import signal
import socket
import threading
import time

import expertd
import numpy as np
import pytest
from checkpoints import random_model


@pytest.fixture
def silent():
    """An address that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def assert_heeds_ctrl_c(wait, after=0.11):
    """The best of three counts, since the machine may be busy."""
    delays = []

    def press():
        delays.append(-time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        while len(delays) < 3 and not any(delay < 0.05 for delay in delays):
            timer = threading.Timer(after, press)
            timer.start()
            try:
                with pytest.raises(KeyboardInterrupt):
                    wait()
            finally:
                timer.cancel()
            delays[-1] += time.monotonic()
    finally:
        signal.signal(signal.SIGINT, before)
    assert min(delays) < 0.05


@pytest.mark.parametrize(
    "wait",
    [
        lambda client, _: client.describe(),
        lambda client, x: client.forward(0, x),
        lambda client, x: client.submit(0, x).stats(),
        lambda client, x: client.submit(0, x, return_routes=True),
    ],
)
def test_a_wait_for_a_server(silent, wait):
    client = expertd.Client(silent)
    assert_heeds_ctrl_c(lambda: wait(client, np.ones((1, 256), "float32")))


def test_from_pretrained(silent, tmp_path, monkeypatch):
    random_model("mixtral").save_pretrained(tmp_path)
    with pytest.raises(expertd.UnavailableError):  # Its imports are then done.
        expertd.from_pretrained(tmp_path, expertd.Client(silent, connect_timeout=0))
    assert_heeds_ctrl_c(lambda: expertd.from_pretrained(tmp_path, silent), after=0.5)

    def flush_for_long(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # As a wait for the disk is deaf.
        time.sleep(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(os, "fdatasync", flush_for_long)
    assert_heeds_ctrl_c(lambda: expertd.from_pretrained(tmp_path, silent))


def test_a_wait_for_a_cuda_stream(silent, monkeypatch):
    from expertd import _torch_calls

    class BusyStream:
        def query(self):
            return False

    monkeypatch.setattr(_torch_calls._unfinished, "streams", {BusyStream()})
    assert_heeds_ctrl_c(lambda: _torch_calls.finish(expertd.Client(silent)._connection))
