"""Mutual TLS between the programs."""

import shutil
import time

import pytest
from certificates import DAY, by_name, issue, issue_authority, issue_server, new_authority, tls
from forwarder import Forwarder
from programs import ANY_PORTS, Load, Server, eventually, refusal, run
from tools import free_ports

DEMO = ["--demo", "--device=cpu", "--health_listen=127.0.0.1:0"]
EXPIRY = "expertd_tls_expiry_timestamp_seconds"


@pytest.fixture
def ours(tmp_path):
    return new_authority(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return new_authority(tmp_path / "theirs")


@pytest.fixture
def server(ours):
    with Server(*DEMO, *tls(ours, "server")) as server:
        yield server


def answers(server, folder):
    return run("expertctl", "describe", by_name(server), *tls(folder, "client")).returncode == 0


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
        eventually(lambda: answers(server, theirs))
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
    assert_both_refuse(flags, text)


def assert_both_refuse(flags, text):
    assert text in refusal(
        "expertctl", "describe", f"--target=127.0.0.1:{free_ports(1)[0]}", *flags
    )
    assert text in refusal("expertd", *DEMO, *ANY_PORTS, *flags)


def cut_the_second_authority_short(folder):
    text = (folder / "ca.crt").read_text()
    (folder / "ca.crt").write_text(text + text[:200])


def sign_by_an_expired_intermediate(folder):
    issue_authority(folder, "middle", by="ca", end=-60)
    issue_server(folder, by="middle")
    with (folder / "server.crt").open("a") as chain:
        chain.write((folder / "middle.crt").read_text())


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda folder: issue_server(folder, end=-60), "certificate: it expired at 20"),
        (lambda folder: issue_server(folder, start=600), "it is not valid before 20"),
        (lambda folder: issue_authority(folder, end=-60), "authority: it expired at"),
        (lambda folder: issue(folder, "server", "extendedKeyUsage=codeSigning"), "key usage"),
        (sign_by_an_expired_intermediate, "an intermediate one: it expired"),
        (cut_the_second_authority_short, "as the TLS certificate authority"),
    ],
)
def test_certificates_that_no_peer_would_take_are_refused_at_start(ours, damage, text):
    damage(ours)
    assert_both_refuse(tls(ours, "server"), text)


def test_server_and_client_keep_the_last_good_files(server, ours, tmp_path):
    good = shutil.copytree(ours, tmp_path / "good")
    flags = [*tls(ours, "client"), "--pause=20ms", "--duration=1m"]
    with (
        Forwarder(server.target) as proxy,
        Load(by_name(proxy), *flags) as load,
    ):
        eventually(lambda: server.metric("expertd_requests_total", "OK") > 0)
        for suffix, text, complaint in [
            ("crt", "", "holds no certificate"),
            ("key", (good / "ca.key").read_text(), "must be the certificate's"),
        ]:
            shutil.copytree(good, ours, dirs_exist_ok=True)
            for side in ("server", "client"):
                (ours / f"{side}.{suffix}").write_text(text)
            eventually(lambda: complaint in server.log() and complaint in load.log(), 5)  # noqa: B023
        time.sleep(1)  # For gRPC to have read whatever it is given.
        proxy.cut()
        calls = server.metric("expertd_requests_total", "OK")
        eventually(lambda: server.metric("expertd_requests_total", "OK") > calls + 2, 5)
        assert server.is_serving()
        assert server.log().count("keeping the last usable files") >= 2
        load.interrupt()
        load.finish()


def test_a_server_is_not_serving_from_its_certificates_expiry_until_a_renewal(ours):
    expiry = issue_server(ours, end=3)
    with Server(*DEMO, "--queue_mib=16", *tls(ours, "server")) as server:
        eventually(lambda: not server.is_serving(), 5)
        assert time.time() >= expiry == server.metric(EXPIRY, "certificate")
        assert server.metric(EXPIRY, "authority") == pytest.approx(expiry + 30 * DAY, abs=60)
        assert server.metric("expertd_ready") == 0
        assert server.is_serving("liveness")
        eventually(lambda: "a TLS certificate has expired" in server.log())

        expiry = issue_server(ours)
        eventually(server.is_serving)
        assert answers(server, ours)
        assert server.metric(EXPIRY, "certificate") == expiry
