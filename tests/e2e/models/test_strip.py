"""`expertctl strip`. test_transformers.py runs the models that it writes."""

import json
import signal
import struct
import subprocess

import expertd
import pytest
import torch
from checkpoints import edit_config, edit_tensors, random_model
from programs import BIN, Server, eventually, peak_bytes, refusal, run, strip
from safetensors.torch import load_file, save_file

WEIGHTS, MANIFEST = "expertd/model.safetensors", "expertd/manifest.json"


@pytest.fixture
def whole(tmp_path):
    """Layer 0 is dense."""
    random_model("qwen3_moe").save_pretrained(tmp_path / "whole")
    return tmp_path / "whole"


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def read_header(path):
    with path.open("rb") as file:
        return json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))


def add_sparse_tensor(folder, size):
    """A shard of `size` zeros that takes no room, beside the checkpoint's one file."""
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    header = json.dumps({"big": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with (folder / "b.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(file.tell() + size)
    shards = dict.fromkeys(load_file(folder / "a.safetensors"), "a.safetensors")
    index = {"weight_map": shards | {"big": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_it_keeps_every_other_tensor_exactly_and_aligned(whole, tmp_path):
    others = {
        "a.odd": torch.arange(3, dtype=torch.int8),
        "b.mask": torch.tensor([True, False]),
        "c.double": torch.tensor(1.5, dtype=torch.float64),
        "d.empty": torch.zeros(0, 4),
        "e.several_chunks": torch.randn(2_500_001),
        "model.layers.1.mlp.experts.0.up_proj.input_scale": torch.ones(1),
        "model.layers.11.mlp.gate.weight": torch.ones(2),
    }
    edit_tensors(whole, lambda tensors: tensors.update(others))
    before = load_file(whole / "model.safetensors")
    path = strip(whole, tmp_path / "out") / WEIGHTS
    after = load_file(path)
    assert "model.layers.1.mlp.gate.weight" in after
    assert set(after) == {name for name in before if ".1.mlp.experts." not in name}
    for name, entry in read_header(path).items():
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
        assert entry["data_offsets"][0] % after[name].element_size() == 0


def test_shards_behind_links_give_the_same_plain_files(whole, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    random_model("qwen3_moe").save_pretrained(blobs, max_shard_size="100KB")
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    single, sharded = strip(whole, tmp_path / "single"), strip(snapshot, f"{tmp_path}/sharded/")
    assert names_in(single) == names_in(sharded)
    for name in names_in(sharded):
        assert not (sharded / name).is_symlink()
        assert (sharded / name).read_bytes() == (single / name).read_bytes()


def test_it_copies_small_files_and_records_the_fingerprint_and_the_digests(whole):
    kept = {"tokenizer.json", "LICENSE", "additional_chat_templates/tools.jinja"}
    for name in kept | {".git/HEAD", "pytorch_model.bin", "original/model.safetensors", "all.tar"}:
        (whole / name).parent.mkdir(exist_ok=True)
        (whole / name).write_text(name)
    with (whole / "all.tar").open("wb") as file:
        file.truncate(1 << 30)
    edit_config(whole, limit=float("inf"))
    out = whole / "stripped"
    result = run("expertctl", "strip", whole, out)
    assert "all.tar, which is large" in result.stdout, result
    assert names_in(out) == kept | {"config.json", "generation_config.json", WEIGHTS, MANIFEST}
    assert all((out / name).read_text() == name for name in kept)
    with Server(f"--model={whole}", "--device=cpu") as server:
        info = expertd.Client(server.target).describe()
    fingerprint = info.fingerprint
    manifest = {"version": 2, "fingerprint": fingerprint, "digests": {"1": info.digests[1]}}
    written = json.loads((out / MANIFEST).read_text())
    assert list(written.pop("moe_tensors")) == ["model.layers.1.mlp.gate.weight"]
    assert written == manifest
    assert fingerprint in result.stdout
    config = json.loads((whole / "config.json").read_text()) | {"expertd_fingerprint": fingerprint}
    assert json.loads((out / "config.json").read_text()) == config


def test_a_stripped_checkpoint_is_neither_served_nor_stripped(whole, tmp_path):
    out = strip(whole, tmp_path / "out")
    assert "is a stripped checkpoint" in refusal("expertd", f"--model={out}")
    assert "is a stripped checkpoint" in refusal("expertctl", "strip", out, tmp_path / "again")


def test_it_overwrites_nothing(whole, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = names_in(tmp_path)
    for out in (whole, f"{whole}/", tmp_path / "file", f"{tmp_path}/file/", tmp_path / "link"):
        assert "already exists" in refusal("expertctl", "strip", whole, out)
    assert names_in(tmp_path) == before
    assert (tmp_path / "file").read_text() == "mine"


def test_bad_arguments_and_broken_checkpoints_leave_nothing(whole, tmp_path):
    out = tmp_path / "out"
    assert "needs MODEL and OUT" in refusal("expertctl", "strip", whole)
    assert "config.json" in refusal("expertctl", "strip", tmp_path / "absent", out)
    assert "No such file" in refusal("expertctl", "strip", whole, out / "deeper")
    (whole / "tokenizer.json").symlink_to("not-downloaded")
    assert "tokenizer.json" in refusal("expertctl", "strip", whole, out)
    (whole / "tokenizer.json").unlink()
    add_sparse_tensor(whole, 8)
    (whole / "b.safetensors").unlink()
    assert "b.safetensors" in refusal("expertctl", "strip", whole, out)
    assert list(tmp_path.iterdir()) == [whole]


def test_a_failed_write_leaves_nothing(whole, tmp_path):
    result = subprocess.run(
        ["prlimit", "--fsize=100000", BIN / "expertctl", "strip", whole, tmp_path / "out"],
        capture_output=True,
        text=True,
        restore_signals=False,  # Python ignores SIGXFSZ, so the write fails as on a full disk.
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert list(tmp_path.iterdir()) == [whole]


def test_it_streams_and_an_interruption_leaves_nothing(whole, tmp_path):
    add_sparse_tensor(whole, 8 << 30)
    command = [BIN / "expertctl", "strip", whole, tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            draft = tmp_path / f"out.partial-{process.pid}" / WEIGHTS
            eventually(lambda: draft.exists() and draft.stat().st_size > 128 << 20)
            assert peak_bytes(process.pid) < 64 << 20
            assert not (tmp_path / "out").exists()
        finally:
            process.send_signal(signal.SIGTERM)
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 1
    assert list(tmp_path.iterdir()) == [whole]


def test_it_follows_a_linked_folder_and_keeps_only_the_adapter_that_applies(whole, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/tools.jinja").write_text("a template")
    (whole / "templates").symlink_to(tmp_path / "elsewhere")
    (whole / "templates/adapter_model.safetensors").write_text("other weights")
    save_file({"lm_head.lora_A.weight": torch.ones(1)}, whole / "adapter_model.safetensors")
    result = run("expertctl", "strip", whole, tmp_path / "out")
    assert "left out the adapter" in result.stdout + result.stderr
    assert list(load_file(tmp_path / "out/adapter_model.safetensors")) == ["lm_head.lora_A.weight"]
    assert (tmp_path / "out/templates/tools.jinja").read_text() == "a template"
