"""More connections than the server has descriptors for."""

import contextlib
import resource
import socket
import urllib.request
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from programs import Server, eventually, run
from tools import lacking

DEMO = ["--demo", "--device=cpu", "--health_listen=127.0.0.1:0"]
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
HTTP2_PING = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0]) + bytes(8)


@contextlib.contextmanager
def connections(target, count, greeting=b""):
    with contextlib.ExitStack() as stack:
        host, _, port = target.rpartition(":")
        sockets = []
        for _ in range(count):
            sockets.append(stack.enter_context(socket.create_connection((host, port), 5)))
            sockets[-1].sendall(greeting)
        yield sockets


def answers(server):
    return run("expertctl", "describe", f"--target={server.target}").returncode == 0


def descriptors(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def test_the_soft_limit_is_raised():
    with Server(*DEMO, prefix=["prlimit", "--nofile=64:1024"]) as server:
        with connections(server.target, 200):
            eventually(lambda: descriptors(server) > 200, 5)
            assert answers(server)
        eventually(lambda: descriptors(server) < 64)


def test_silent_connections_shut_nobody_out_of_any_port():
    with (
        Server(*DEMO, prefix=["prlimit", "--nofile=128"]) as server,
        connections(server.target, 70, HTTP2_PREFACE),
        connections(server.target, 70),
        connections(server.health_target, 40),
        connections(server.metrics_url.split("/")[2], 40, b"GET /metr"),
    ):
        eventually(lambda: answers(server), 8)
        assert server.is_serving()
        with urllib.request.urlopen(server.metrics_url, timeout=5) as page:
            assert b"expertd_ready 1" in page.read()
        assert server.log().count("is short of descriptors") == 3


def test_it_accepts_again_after_descriptors_have_run_out():
    with Server(*DEMO) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        with connections(server.target, 100):
            eventually(lambda: descriptors(server) == 64)
        assert answers(server)
        assert "Too many open files" in server.log()
        eventually(lambda: "accepts connections again" in server.log())


def test_a_server_with_no_room_is_not_serving_and_keeps_the_callers_that_it_has():
    with (
        Server(*DEMO, prefix=["prlimit", "--nofile=128"]) as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == 1
        with connections(server.target, 140, HTTP2_PREFACE) as sockets:

            def keep_all_busy():
                for each in sockets:
                    each.sendall(HTTP2_PING)
                return health.Check(HealthCheckRequest()).status != 1

            eventually(keep_all_busy, 8)
            assert not server.is_serving()
            assert server.is_serving("liveness")
            assert server.metric("expertd_ready") == 0
            assert next(health.Watch(HealthCheckRequest(), timeout=5)).status == 1
        eventually(server.is_serving)
        assert answers(server)


def test_every_port_takes_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        lacking("IPv6")
    ports = [f"--{port}=[::1]:0" for port in ("listen", "health_listen", "metrics_listen")]
    with Server(*DEMO, *ports) as server:
        assert answers(server)
        assert server.is_serving()
        assert server.metrics_url.startswith("http://[::1]:")
        assert server.metric("expertd_ready") == 1
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(server.metrics_url + "s")


def test_the_metrics_port_can_be_turned_off():
    with Server(*DEMO, "--metrics_listen=") as server:
        assert server.metrics_url is None
        assert answers(server)
