"""Mutual TLS between the programs."""

import shutil

import pytest
from programs import ANY_PORTS, Load, Server, eventually, refusal, run
from tools import output

KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]


def new_authority(folder):
    """Fills a folder with ca.crt, and the certificates and keys of a server and a client."""
    folder.mkdir()
    authority = ["-CA", folder / "ca.crt", "-CAkey", folder / "ca.key"]
    for name, flags in {
        "ca": [],
        "server": [*authority, "-addext", "subjectAltName=DNS:localhost"],
        "client": authority,
    }.items():
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
        output("openssl", "req", "-x509", *KEY, "-subj", f"/CN={name}", *files, *flags)
    return folder


def tls(folder, side):
    files = {"cert": f"{side}.crt", "key": f"{side}.key", "ca": "ca.crt"}
    return [f"--tls_{flag}={folder / name}" for flag, name in files.items()]


@pytest.fixture
def ours(tmp_path):
    return new_authority(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return new_authority(tmp_path / "theirs")


@pytest.fixture
def server(ours):
    with Server("--demo", "--device=cpu", *tls(ours, "server")) as server:
        yield server


def by_name(server):
    return f"--target={server.target.replace('127.0.0.1', 'localhost')}"


def test_both_sides_check_the_other(server, ours, theirs):
    describe = ["expertctl", "describe", "--timeout=700ms"]
    by_number = f"--target={server.target}"
    assert run(*describe[:2], by_name(server), *tls(ours, "client")).returncode == 0
    named = [by_number, "--tls_server_name=localhost"]
    assert run(*describe[:2], *named, *tls(ours, "client")).returncode == 0
    for flags in (
        [by_name(server)],
        [by_name(server), *tls(theirs, "client"), f"--tls_ca={ours}/ca.crt"],
        [by_name(server), *tls(ours, "client"), f"--tls_ca={theirs}/ca.crt"],
        [by_number, *tls(ours, "client")],
    ):
        assert "UNAVAILABLE" in (line := refusal(*describe, *flags))
        assert "TLS" in line


def test_certificates_are_replaced_without_a_restart_or_a_lost_call(server, ours, theirs):
    flags = ["--callers=2", "--tokens=1,700", "--check", "--pause=5ms", "--duration=4s"]
    with Load(by_name(server), *tls(ours, "client"), *flags) as load:
        eventually(lambda: server.metric("expertd_requests_total", "OK") > 20)
        shutil.copytree(theirs, ours, dirs_exist_ok=True)
        describe = ["expertctl", "describe", by_name(server), *tls(theirs, "client")]
        eventually(lambda: run(*describe).returncode == 0)
        load.finish()


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--tls_key=", "needs all of"),
        ("--tls_cert={}/absent", "absent as the TLS certificate: No such file"),
        ("--tls_key={}/client.key", "must be the certificate's"),
        ("--tls_ca={}/ca.key", "as the TLS certificate authority"),
    ],
)
def test_unusable_files_are_refused_in_one_line(ours, flag, text):
    flags = [*tls(ours, "server"), flag.format(ours)]
    assert text in refusal("expertd", "--demo", "--device=cpu", *ANY_PORTS, *flags)
    assert text in refusal("expertctl", "describe", *flags)
