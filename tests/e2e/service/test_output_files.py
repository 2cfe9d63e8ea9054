"""What expertctl does to the files that it is told to write."""

import os
import stat
import subprocess

import pytest
from checkpoints import random_model, random_tokens
from programs import BIN, Server, strip


@pytest.fixture(scope="module")
def server():
    with Server("--demo", "--device=cpu") as server:
        yield server


@pytest.fixture(params=["forward", "load"])
def write(request, server):
    """A function that runs the command with a file to write, and perhaps a limit on its size."""

    def write(path, most_bytes="unlimited", **options):
        if request.param == "load":
            arguments = ["load", f"--target={server.target}", "--duration=1ms", f"--csv={path}"]
        else:
            arguments = server.forward_arguments(0, {"hidden_states": random_tokens(2, 256)})
            arguments.append(f"--output={path}")
        command = ["prlimit", f"--fsize={most_bytes}", BIN / "expertctl", *arguments]
        return subprocess.run(command, capture_output=True, check=False, **options)

    return write


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_links_and_modes_are_kept_and_a_failed_write_changes_nothing(write, link, tmp_path):
    file = path = tmp_path / "file"
    file.write_text("earlier")
    file.chmod(0o640)
    if link:
        link(file, path := tmp_path / "link")
    failed = write(path, most_bytes=20)
    assert file.read_text() == "earlier"
    assert (failed.returncode, b"File too large" in failed.stderr) == (1, True)

    assert write(path).returncode == 0
    assert file.stat().st_size > 20
    assert (path.samefile(file), path.is_symlink(), mode(file)) == (True, link is os.symlink, 0o640)
    assert set(tmp_path.iterdir()) == {file, path}


def test_a_dangling_link_and_a_descriptor_are_written_through(write, tmp_path):
    (tmp_path / "link").symlink_to("new")
    assert write(tmp_path / "link", umask=0o022).returncode == 0
    assert mode(tmp_path / "new") == 0o644
    with (tmp_path / "held").open("w+b") as held:
        assert write(f"/dev/fd/{held.fileno()}", pass_fds=[held.fileno()]).returncode == 0
        assert held.read(20) == (tmp_path / "new").read_bytes()[:20]


def test_the_stripped_copy_of_a_private_checkpoint_is_private(tmp_path):
    whole = tmp_path / "whole"
    random_model("mixtral").save_pretrained(whole)
    for name, bits in {"": 0o750, "config.json": 0o640, "model.safetensors": 0o600}.items():
        (whole / name).chmod(bits)
    out = strip(whole, tmp_path / "out")
    others = [mode(out / name) & 0o027 for name in ("", "config.json")]
    assert (others, [mode(path) for path in out.rglob("*.safetensors")]) == ([0, 0], [0o600])
