"""Checked calls during a seeded mix of kills, freezes, cuts, stalled readers, changes of split and
new certificates.

EXPERTD_FAULT_SECONDS sets the length, and EXPERTD_FAULT_SEED the mix.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import expertd
import grpc
import torch
from certificates import issue, issue_server, new_authority, tls
from checkpoints import random_tokens
from forwarder import Forwarder
from generated import wire
from programs import Server, eventually, status_bytes

SECONDS = int(os.environ.get("EXPERTD_FAULT_SECONDS", "15"))
SEED = int(os.environ.get("EXPERTD_FAULT_SEED", "1"))
DEMO = ["--demo", "--device=cpu", "--cpu_threads=1", "--queue_mib=32"]
TIMEOUT = 5
LATENESS = 1  # What a busy machine may add to it, before the caller's thread runs again.
X = random_tokens(1200, 256)
# The anchor holds experts 0-7 and is never killed. Either of these completes it.
COMPLETING = ["--experts=8-15", "--experts=0-15"]
# While a server is on its way, the others may lack a part of the model.
MAY_FAIL_WITH = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "FAILED_PRECONDITION"}


class Cluster(contextlib.ExitStack):
    """Three servers with TLS. Two are behind proxies, and the last has a Unix socket instead."""

    def __init__(self, pb, files, dice):
        super().__init__()
        self.pb, self.files, self.dice = pb, files, dice
        self.socket = self.enter_context(tempfile.TemporaryDirectory()) + "/socket"
        self.servers = [self.start(0, "--experts=0-7")]
        self.servers += [self.start(1, COMPLETING[0]), self.start(2, COMPLETING[1])]
        self.callback(lambda: [server.__exit__() for server in self.servers])
        self.proxies = [self.enter_context(Forwarder(s.target)) for s in self.servers[:2]]
        self.targets = [*(proxy.target for proxy in self.proxies), f"unix:{self.socket}"]

    def start(self, index, part):
        local = [f"--local_listen={self.socket}"] if index == 2 else []
        return Server(*DEMO, part, *tls(self.files, "server"), *local)

    def client(self, targets):
        files = {"tls_cert": "client.crt", "tls_key": "client.key", "tls_ca": "ca.crt"}
        paths = {name: self.files / file for name, file in files.items()}
        return expertd.Client(targets, timeout=TIMEOUT, tls_server_name="localhost", **paths)

    def replace(self, kill):
        index = self.dice.choice([1, 2])
        parts = COMPLETING if index == 1 else [*COMPLETING, "--layers=0-1", "--layers=2-3"]
        with self.servers[index] as old:
            if kill:
                old.kill()
        self.servers[index] = self.start(index, self.dice.choice(parts))
        self.proxies[1].upstream = self.servers[1].target

    def kill(self):
        self.replace(kill=True)

    def change_split(self):
        self.replace(kill=False)

    def freeze(self):
        process = self.dice.choice(self.servers).process
        process.send_signal(signal.SIGSTOP)
        time.sleep(self.dice.choice([0.2, 1, 3.5]))
        process.send_signal(signal.SIGCONT)

    def cut(self):
        self.dice.choice(self.proxies).cut()

    def silence(self):
        for connection in self.dice.choice(self.proxies).connections[-1:]:
            connection.silent = True

    def stall_readers(self):
        pems = [(self.files / name).read_bytes() for name in ("ca.crt", "client.key", "client.crt")]
        target = self.servers[0].target.replace("127.0.0.1", "localhost")
        request = self.pb.ForwardRequest(layer=0, hidden_states=wire(X[:256]), allow_partial=True)
        with grpc.secure_channel(target, grpc.ssl_channel_credentials(*pems)) as channel:
            method = channel.stream_stream("/expertd.v1.Experts/ForwardStream")
            unread = [method(itertools.repeat(request.SerializeToString(), 60)) for _ in range(3)]
            time.sleep(self.dice.choice([0.5, 3]))
            for stream in unread:
                stream.cancel()

    def rotate_certificates(self):
        issue_server(self.files)
        issue(self.files, "client", "basicConstraints=CA:FALSE")


def keep_calling(client, right_answers, dice, stop):
    """Counts how its calls ended."""
    ends = collections.Counter()
    outputs = {tokens: expertd.shared_like(X[:tokens]) for tokens in (1, 8, 200, 1000)}
    while not stop.wait(0.005):
        layer, first, tokens = dice.randrange(4), dice.randrange(200), dice.choice(list(outputs))
        rows = slice(first, first + tokens)
        start = time.monotonic()
        try:
            output = client.forward(layer, X[rows], out=dice.choice([None, outputs[tokens]]))
            matches = [(output == answer[rows]).all(dim=1) for answer in right_answers[layer]]
            assert torch.stack(matches).any(dim=0).all(), "a row is wrong"
            ends["OK"] += 1
        except expertd.Error as error:
            assert error.code.name in MAY_FAIL_WITH, error  # noqa: PT017
            ends[error.code.name] += 1
        assert time.monotonic() - start < TIMEOUT + LATENESS
    return ends


def usage_of(pid):
    """MiB and descriptors."""
    return status_bytes(pid, "VmRSS") >> 20, len(os.listdir(f"/proc/{pid}/fd"))


def test_no_row_is_wrong_and_every_call_ends_in_time(pb, tmp_path):
    dice, stop, usage = random.Random(SEED), threading.Event(), []
    with (
        Cluster(pb, new_authority(tmp_path / "tls"), dice) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        # The sum of two shards is rounded otherwise than one server's.
        splits = [cluster.client(cluster.targets[:2]), cluster.client(cluster.targets[2:])]
        right_answers = [[split.forward(layer, X) for split in splits] for layer in range(4)]
        del splits
        clients = [cluster.client(cluster.targets) for _ in range(2)]
        callers = [
            pool.submit(keep_calling, clients[i % 2], right_answers, random.Random(SEED + i), stop)
            for i in range(4)
        ]
        faults = [cluster.kill, cluster.change_split, cluster.freeze, cluster.cut, cluster.silence]
        faults += [cluster.stall_readers, cluster.rotate_certificates]
        end = time.monotonic() + SECONDS
        try:
            while time.monotonic() < end and not any(caller.done() for caller in callers):
                for fault in dice.sample(faults, len(faults)):
                    fault()
                    time.sleep(dice.uniform(0.1, 0.6))
                usage.append([*usage_of(cluster.servers[0].process.pid), *usage_of(os.getpid())])
        finally:
            stop.set()
        ends = sum((caller.result() for caller in callers), collections.Counter())
        for client, layer in itertools.product(clients, range(4)):
            assert any(map(client.forward(layer, X).equal, right_answers[layer]))
        eventually(lambda: cluster.servers[0].metric("expertd_queue_bytes") == 0, seconds=60)

    parts = torch.tensor(usage).tensor_split(min(5, len(usage)))
    peaks = torch.stack([part.amax(dim=0) for part in parts])
    print(f"\n{len(usage) * len(faults)} faults; {dict(ends)}")
    print("Peak MiB and descriptors of the anchor, then of the callers, over time:", peaks.tolist())
    assert ends["OK"] > 10 * (ends.total() - ends["OK"])
    if len(peaks) == 5:
        assert (peaks[3:].amax(dim=0) < peaks[:3].amax(dim=0) + torch.tensor([64, 16] * 2)).all()
