"""Mixed, cancelled and malformed calls at twice what a server can take.

EXPERTD_SOAK_SECONDS sets the length. On a GPU the layers have the size of Qwen3-30B-A3B's.
"""

import os
import random
import subprocess
import time

from checkpoints import random_tokens
from generated import connect, wire
from programs import Load, Server, eventually, resident_bytes

SECONDS = int(os.environ.get("EXPERTD_SOAK_SECONDS", "5"))
MIX = ["--callers=20", "--tokens=1,8,8,64,1000", "--walk", "--check"]


def misbehave(pb, stub, x, expected, choose):
    """One stream of good, cancelled, expiring and malformed requests. Each must end once."""
    requests, allowed = [], []
    for number in range(40):
        fields, codes = choose(
            [
                ({}, {0, 14}),
                ({"timeout_seconds": 1e-4}, {0, 4, 14}),
                ({"hidden_states": x | {"shape": [2**40, x["shape"][1]]}}, {3}),
                ({"hidden_states": x | {"data": b"short"}}, {3}),
                ({"layer": 1000}, {5}),
            ]
        )
        requests.append(pb.ForwardRequest(**{"layer": 0, "hidden_states": x} | fields, id=number))
        if choose([True, False]):
            requests.append(pb.ForwardRequest(id=number, cancel=True))
            codes = codes | {1}
        allowed.append(codes)
    replies = sorted(stub.ForwardStream(iter(requests), timeout=60), key=lambda reply: reply.id)
    assert [reply.id for reply in replies] == list(range(40))
    for reply, codes in zip(replies, allowed, strict=True):
        assert reply.code in codes
        assert reply.code != 0 or reply.output == expected
    stub.ForwardStream(iter(requests)).cancel()
    stub.Forward.future(requests[0]).cancel()


def device_mib(device):
    if device != "cuda":
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


def test_overload_gives_no_wrong_row_no_lost_call_and_flat_memory(pb, device):
    model = ["--demo=qwen3-30b-a3b", "--layers=0-3"] if device == "cuda" else ["--demo"]
    with Server(*model, f"--device={device}", "--queue_mib=64") as server, connect(server) as stub:
        target = f"--target={server.target}"
        with Load(target, *MIX, "--duration=1s") as load:
            rows = load.finish()
        # Callers send at equal rates here, so the capacity is counted in tokens.
        mean_tokens = sum(row["tokens"] * row["callers"] for row in rows) / 20
        capacity = sum(row["tokens_per_s"] for row in rows) / mean_tokens
        rate = 2 * capacity
        x = wire(random_tokens(3, int(server.describe()["hidden_size"])))
        expected = stub.Forward(pb.ForwardRequest(layer=0, hidden_states=x)).output
        choose = random.Random(1).choice

        length = f"--duration={SECONDS / 1.2}s"
        while True:
            memory = []
            hurried = [f"--rate={rate}", "--retry=false", "--timeout=1s"]
            with (
                Load(target, *MIX, length, *hurried) as flood,
                Load(target, *MIX, length, "--callers=5", "--pause=10ms") as patient,
            ):
                while flood.running():
                    misbehave(pb, stub, x, expected, choose)
                    memory.append((resident_bytes(server.process) >> 20, device_mib(device)))
                    time.sleep(0.2)
                rows = flood.finish(may_fail_with=["UNAVAILABLE", "DEADLINE_EXCEEDED"])
                patient_rows = patient.finish()
            if any(row["failed"] for row in rows):
                break
            # On a busy machine the capacity may have been measured too low.
            rate *= 2
            assert rate < 64 * capacity, "the server was never overloaded"

        eventually(lambda: server.metric("expertd_queue_bytes") == 0)
        assert server.metric("expertd_queue_requests") == 0
        counts = {k[1]: v for k, v in server.metrics().items() if k[0] == "expertd_requests_total"}

    host, on_device = zip(*memory, strict=True)
    fifths = [max(host[i * len(host) // 5 : (i + 1) * len(host) // 5 + 1]) for i in range(5)]
    print(f"\n{rate:.0f} calls/s", *rows, *patient_rows, counts, sep="\n")
    print(f"MiB on the host, by fifths: {fifths}; on the device: {set(on_device)}")
    assert sum(row["calls"] for row in rows) > 0
    assert len(set(on_device)) == 1
    assert max(fifths[3:]) < max(fifths[:3]) + 64
