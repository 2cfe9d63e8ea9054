"""The server's log, when it floods or nobody reads it, and the signals that it reports."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess

import grpc
import pytest
from checkpoints import random_model
from programs import ANY_PORTS, BIN, Server, eventually, run

DEMO = ["--demo", "--device=cpu", "--queue_mib=16"]
NOT_UTF8 = b"\x3a\x01\xff"  # As a ForwardRequest's fingerprint. protobuf logs a line for it.


def send_bad_requests(target, count):
    with grpc.insecure_channel(target) as channel:
        for _ in range(count):
            with pytest.raises(grpc.RpcError) as failure:
                channel.unary_unary("/expertd.v1.Experts/Forward")(NOT_UTF8, timeout=5)
            assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("reader", ["stalls", "leaves"])
def test_a_log_that_is_not_read_stops_neither_calls_nor_the_exit(reader):
    read_end, write_end = os.pipe()
    capacity = fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 4096)
    command = [BIN / "expertd", *ANY_PORTS, *DEMO, "--slow_call=0s"]
    # gRPC then logs too.
    env = os.environ | {"GRPC_VERBOSITY": "DEBUG"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(read_end, errors="replace"))
        stack.callback(os.close, write_end)
        process = stack.enter_context(subprocess.Popen(command, stderr=write_end, env=env))
        stack.callback(process.kill)
        target = next(filter(None, (re.search(r"ready on (\S+),", line) for line in log)))[1]
        if reader == "leaves":
            log.close()
        else:
            with open(f"/proc/self/fd/{write_end}", "wb", buffering=0) as filler:
                os.set_blocking(filler.fileno(), False)
                filler.write(bytes(capacity))
        send_bad_requests(target, 100)
        result = run("expertctl", "load", f"--target={target}", "--duration=50ms", "--timeout=5s")
        assert result.returncode == 0, result.stderr
        process.terminate()
        assert process.wait(timeout=5) == 0


def test_a_flood_is_cut_short_and_counted_and_hides_no_other_line():
    with Server(*DEMO) as server:
        send_bad_requests(server.target, 300)
        server.process.terminate()
        server.process.wait(timeout=5)
        log = server.log()
    shown = len(re.findall(r"^\[libprotobuf", log, re.M))
    assert 0 < shown <= 30
    assert shown + sum(map(int, re.findall(r"^left out (\d+) lines", log, re.M))) == 300
    assert "draining" in log


def test_what_precedes_an_abort_reaches_the_log():
    with Server(*DEMO, prefix=["prlimit", "--core=0"]) as server:
        send_bad_requests(server.target, 15)
        server.process.send_signal(signal.SIGABRT)
        server.exit_status = -signal.SIGABRT
        server.process.wait(timeout=5)
        assert "left out 5 lines; the last: [libprotobuf" in server.log()


def test_the_signals_of_a_reload_are_logged_and_ignored():
    with Server(*DEMO) as server:
        for each in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            server.process.send_signal(each)
        eventually(lambda: len(re.findall("ignored SIG(HUP|USR1|USR2)", server.log())) == 3, 5)
        assert server.describe()["model_name"] == "demo:small"


def test_the_models_name_is_in_the_log_the_description_and_the_metrics(tmp_path):
    folder = tmp_path / "first"
    random_model("mixtral").save_pretrained(folder)
    for path, claim, name in [
        ("models--an-org--a.model/snapshots/0da7a48b", None, "an-org/a.model"),
        (os.fsdecode(b'caf\xc3\xa9 "{}"\n\x1b\xff'), None, 'café "{}"\\n\\033\\377'),
        ("model", "org/name@0da7a48b", "org/name"),
    ]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        folder = folder.rename(tmp_path / path)
        if claim:
            (folder / ".checkpoint").write_text(claim)
        with Server(f"--model={folder}/", "--device=cpu", "--queue_mib=16") as server:
            assert f" of {name} (mixtral) as " in server.log()
            assert server.describe()["model_name"] == name
            assert any(key[0] == "expertd_model_info" and name in key for key in server.metrics())
