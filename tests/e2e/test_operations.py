"""Health, reflection, metrics and shutdown."""

import urllib.request

import grpc
import pytest
from checkpoints import random_tokens
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from programs import Server, refusal
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture
def server():
    with Server("--demo", "--device=cpu") as server:
        yield server


def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"expertd.v1.Experts", "grpc.health.v1.Health"} <= set(database.get_services())
        service = database.FindFileContainingSymbol("expertd.v1.Experts").service[0]
        assert [method.name for method in service.method] == ["Describe", "Forward"]


def test_sigterm_turns_health_off_and_exits_with_a_watch_open(server):
    with grpc.insecure_channel(server.target) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=20)
        assert next(watch).status == HealthCheckResponse.SERVING
        server.process.terminate()
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert server.process.wait(timeout=10) == 0


def test_metrics_count_calls(server):
    x = random_tokens(5, 256)
    server.forward(0, hidden_states=x)
    refusal("expertctl", *server.forward_arguments(9, {"hidden_states": x}))
    with urllib.request.urlopen(server.metrics_url) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    assert all(family.name.startswith("expertd_") for family in families)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["expertd_requests_total", "OK"] == 1
    assert values["expertd_requests_total", "NOT_FOUND"] == 1
    assert values["expertd_batch_size_tokens_sum",] == 5
    for stage in ("request", "queue", "compute"):
        name = f"expertd_{stage}_duration_seconds"
        assert values[f"{name}_count",] == 1
        assert min(float(key[1]) for key in values if key[0] == f"{name}_bucket") == 25e-6


def test_a_second_server_cannot_share_a_port(server):
    metrics = server.metrics_url.split("/")[2]
    for grpc_address, http_address in ((server.target, "127.0.0.1:0"), ("127.0.0.1:0", metrics)):
        flags = [f"--listen={grpc_address}", f"--metrics_listen={http_address}"]
        line = refusal("expertd", "--demo", "--device=cpu", *flags)
        assert server.target in line or metrics in line
