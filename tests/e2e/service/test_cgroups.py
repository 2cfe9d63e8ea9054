"""The limits of a container or a systemd unit, from made-up files in a private mount namespace."""

import os
import re
import subprocess

import pytest
from programs import ANY_PORTS, BIN, Server

GIB = 1 << 30
NO_LIMIT = 2**63 - 4096
V1 = "1 0 0:1 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
V1 += "2 0 0:2 {root} {top}/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
V1 += "3 0 0:3 / {top}/unified rw - cgroup2 cgroup2 rw\n"
V2 = "1 0 0:1 {root} {top} rw - cgroup2 cgroup2 rw\n"
# The mounts, the cgroup that they show, the process's own, and the files. Each leaves 1 GiB and one
# core.
HOSTS = {
    "a unit": (V2, "/", "/a/b", {"a/b/memory.max": GIB, "a/b/cpu.max": "150000 100000"}),
    "a slice in use": (
        V2,
        "/",
        "/a/b",
        {"a/memory.high": 3 * GIB, "a/memory.stat": f"anon {2 * GIB}\nfile {GIB}"}
        | {"a/cpu.max": "50000 100000", "a/b/memory.max": "max", "a/b/cpu.max": "max 100000"},
    ),
    "a unit of v1": (
        V1,
        "/",
        "/a/b",
        {"memory/a/b/memory.limit_in_bytes": GIB, "cpu,cpuacct/a/b/cpu.cfs_quota_us": -1}
        | {f"cpu,cpuacct/a/cpu.cfs_{name}_us": 100000 for name in ("quota", "period")},
    ),
    "a pod of v1": (
        V1,
        "/pod/box",
        "/pod/box",
        {"memory/memory.limit_in_bytes": NO_LIMIT}
        | {"memory/memory.stat": f"hierarchical_memory_limit {GIB}"}
        | {f"cpu,cpuacct/cpu.cfs_{name}_us": 100000 for name in ("quota", "period")},
    ),
}


@pytest.fixture(params=HOSTS)
def on_host(request, tmp_path):
    """The start of a command that runs a program there."""
    mounts, root, own, files = HOSTS[request.param]
    top = tmp_path / "the cgroups"
    for name, value in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{value}\n")
    (tmp_path / "mountinfo").write_text(
        mounts.format(root=root, top=str(top).replace(" ", r"\040"))
    )
    (tmp_path / "cgroup").write_text(f"2:memory:{own}\n1:cpu,cpuacct:{own}\n0::{own}\n")
    script = (
        'for f in cgroup mountinfo; do mount --bind "$0/$f" /proc/$$/$f || exit; done; exec "$@"'
    )
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("private mounts need user namespaces")
    return prefix


def test_the_memory_limit_is_honoured(on_host):
    command = [*on_host, BIN / "expertd", *ANY_PORTS, "--demo=deepseek-v3-fp8", "--device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert re.search(rf"does not fit.*\b{GIB}\b.* are free", result.stderr), result.stderr


def test_the_cpu_quota_is_honoured(on_host):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is one core anyway")
    with Server("--demo", "--device=cpu", "--queue_mib=16", prefix=on_host) as server:
        assert re.search(r"\b1 threads?\b", server.describe()["device"])
