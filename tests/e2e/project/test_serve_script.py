"""scripts/serve with a model's name, against a mock of the Hugging Face Hub on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from checkpoints import random_model
from programs import ANY_PORTS, BIN, ROOT

NAME, COMMIT = "some/model", "1" * 40
NEEDED = {"config.json", "generation_config.json", "model.safetensors"}
OTHERS = {"consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"}


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one repository, whose contents are `server.files`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.paths.append(path)
        if path.startswith(f"/api/models/{NAME}/tree/"):
            entry = {"type": "file", "oid": COMMIT}
            body = json.dumps([entry | {"path": n, "size": len(files[n])} for n in files]).encode()
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files.get(path.removeprefix(f"/{NAME}/resolve/{COMMIT}/"), b"")
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


@pytest.fixture
def hub(tmp_path):
    random_model("mixtral").save_pretrained(tmp_path / "saved")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {name: (tmp_path / "saved" / name).read_bytes() for name in NEEDED}
        server.files |= dict.fromkeys(OTHERS, b"unwanted")
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def serve(hub, tmp_path):
    """Runs a copy of the script, which finds all built and installed. Gives its status and log."""
    for folder in ("scripts", "deploy"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for folder in ("build", "stubs", "expertd/tools"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "build/bin").symlink_to(BIN)
    (tmp_path / "expertd/tools/hub").symlink_to(sys.prefix)
    for program in ("cmake", "dpkg-query"):
        (tmp_path / "stubs" / program).write_text("#!/bin/sh\necho installed\n")
        (tmp_path / "stubs" / program).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}/stubs:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
    }

    def run(*flags, **variables):
        command = ["scripts/serve", *flags, "--device=cpu", "--queue_mib=256", *ANY_PORTS]
        options = {"cwd": tmp_path, "env": environment | variables, "text": True}
        with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
            log = ""
            for line in process.stderr:
                log += line
                if "expertctl forward" in line:
                    process.terminate()
        return process.returncode, log

    return run


def test_a_name_is_downloaded_into_the_usual_cache_and_served(serve, hub, tmp_path):
    status, log = serve(f"--model={NAME}")
    assert status == 0, log
    assert f"of {NAME} (mixtral)" in log
    cache = huggingface_hub.scan_cache_dir(tmp_path / "huggingface/hub")
    ((revision,),) = (repository.revisions for repository in cache.repos)
    assert {file.file_name for file in revision.files} == NEEDED
    assert not [path for path in hub.paths if path.endswith(tuple(OTHERS))]

    hub.paths.clear()
    status, log = serve("--model", NAME, HF_HUB_OFFLINE="1")
    assert status == 0, log
    assert not hub.paths


def test_a_folder_wins_and_a_wrong_name_or_path_is_explained(serve, hub, tmp_path):
    shutil.copytree(tmp_path / "saved", tmp_path / NAME)
    assert serve(f"--model={NAME}")[0] == 0
    status, log = serve("--model=./absent")
    assert status == 1
    assert "absent/config.json: No such file" in log
    assert not hub.paths

    status, log = serve("--model=some/other")
    assert status == 1
    assert "no folder some/other" in log
    assert "cannot download some/other" in log
    assert "Traceback" not in log
