"""Stripped checkpoints in from_pretrained: both versions, and those that save_pretrained writes."""

import json
import shutil
from pathlib import Path

import expertd
import pytest
import torch
import transformers
from checkpoints import edit_config, edit_tensors, load_oracle, random_model
from programs import refusal, strip
from remote_models import TOKENS, check_logits, load, serve

# `expertctl strip` of expertd 0.1 wrote it, from the checkpoint that `add_blocks` rebuilds.
VERSION_1 = Path(__file__).parent / "stripped_v1"


def add_blocks(tensors):
    """A mixtral's, with H = I = 32 and 4 experts. The values depend on no random generator."""
    shapes = {"gate": (4, 32)} | {
        f"experts.{e}.w{w}": (32, 32) for e in range(4) for w in (1, 2, 3)
    }
    for seed, (name, (rows, columns)) in enumerate(shapes.items()):
        values = (torch.arange(rows * columns) + 1024 * seed) ** 3 % 1009 % 129 - 64
        weight = (values / 256).reshape(rows, columns).bfloat16()
        tensors[f"model.layers.0.block_sparse_moe.{name}.weight"] = weight


def test_version_1_still_opens(tmp_path):
    whole = shutil.copytree(VERSION_1, tmp_path / "whole")
    edit_tensors(whole, add_blocks)
    config = json.loads((whole / "config.json").read_text())
    del config["expertd_fingerprint"]
    (whole / "config.json").write_text(json.dumps(config))
    with serve(whole) as server:
        with pytest.warns(UserWarning, match="strip it again"):
            model = load(VERSION_1, server.target)
        check_logits(model, load_oracle(whole))
        model.save_pretrained(tmp_path / "saved")
        with pytest.warns(UserWarning, match="strip it again"):
            saved = load(tmp_path / "saved", server.target)
        assert torch.equal(saved(TOKENS)[0], model(TOKENS)[0])
        with pytest.warns(UserWarning, match="strip"), pytest.raises(ValueError, match="makes num"):
            load(VERSION_1, server.target, num_experts_per_tok=3)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A checkpoint, and its server's address."""
    folder = tmp_path_factory.mktemp("qwen")
    random_model("qwen2_moe").save_pretrained(folder)
    with serve(folder) as server:
        yield folder, server.target


def assert_only_expertd_loads(folder):
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModel.from_pretrained(folder)
    assert not list(folder.glob("*.safetensors"))  # vLLM would take any of these.
    assert "is a stripped checkpoint" in refusal("expertd", f"--model={folder}")


def test_plain_transformers_cannot_load_version_2(served, tmp_path):
    assert_only_expertd_loads(strip(served[0], tmp_path / "stripped"))


def test_a_saved_remote_model_is_a_stripped_checkpoint(served, tmp_path):
    folder, target = served
    model, saved = load(folder, target), tmp_path / "saved"
    for size in ("1GB", "100KB", "1GB"):  # Nothing of one save may outlive the next.
        model.lm_head.weight.data *= 2
        model.save_pretrained(saved, max_shard_size=size)
        assert_only_expertd_loads(saved)
        assert torch.equal(load(saved, target)(TOKENS).logits, model(TOKENS).logits)
    model.model.save_pretrained(tmp_path / "base")
    assert_only_expertd_loads(tmp_path / "base")
    assert torch.equal(load(tmp_path / "base", target)(TOKENS)[0], model.model(TOKENS)[0])

    other = shutil.copytree(folder, tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors["model.layers.1.mlp.gate.weight"][0].zero_())
    with serve(other) as server, pytest.raises(ValueError, match="other weights"):
        load(saved, expertd.Client(server.target))
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        model.save_pretrained(other)


def test_a_model_that_nobody_holds_can_be_saved(served, tmp_path):
    load(*served).save_pretrained(tmp_path)
    assert_only_expertd_loads(tmp_path)
    assert torch.equal(load(tmp_path, served[1])(TOKENS).logits, load(*served)(TOKENS).logits)


def test_it_loads_by_name_from_the_hubs_cache(served, tmp_path):
    repository = tmp_path / "models--some--name"
    (repository / "snapshots").mkdir(parents=True)
    model = load(*served)
    strip(served[0], repository / "snapshots" / ("0" * 40))
    model.save_pretrained(repository / "snapshots" / ("1" * 40), max_shard_size="100KB")
    for digit in "01":
        hub = {"cache_dir": tmp_path, "revision": digit * 40, "local_files_only": True}
        assert torch.equal(load("some/name", served[1], **hub)(TOKENS)[0], model(TOKENS)[0])


@pytest.mark.parametrize("name", ["gate.weight", "shared_expert.up_proj.weight"])
def test_an_edit_of_the_routers_or_shared_experts_that_it_keeps_is_refused(name, served, tmp_path):
    stripped, name = strip(served[0], tmp_path / "stripped"), f"model.layers.1.mlp.{name}"
    edit_tensors(stripped / "expertd", lambda tensors: None)
    load(stripped, served[1])
    edit_tensors(stripped / "expertd", lambda tensors: tensors[name][0].zero_())
    with pytest.raises(ValueError, match=f"{name} has changed"):
        load(stripped, served[1])


def test_experts_beside_a_stripped_checkpoint_are_refused(served, tmp_path):
    stripped = strip(served[0], tmp_path / "stripped")
    expert = {"model.layers.1.mlp.experts.0.up_proj.weight": torch.ones(96, 160)}
    edit_tensors(stripped / "expertd", lambda tensors: tensors.update(expert))
    with pytest.raises(ValueError, match=r"marked as stripped, but holds model\.layers"):
        load(stripped, served[1])
    shutil.copy(served[0] / "model.safetensors", stripped)
    with pytest.raises(ValueError, match=r"marked as stripped, but holds model\.safetensors"):
        load(stripped, served[1])
    edit_config(stripped, expertd_fingerprint=None)
    load(stripped, served[1])


def test_a_damaged_manifest_never_weakens_the_check(served, tmp_path):
    stripped = strip(served[0], tmp_path / "stripped")
    path = stripped / "expertd/manifest.json"
    good = json.loads(path.read_text())
    texts = ["", "[]", json.dumps(good)[:-9]]
    for key in good:
        texts.append(json.dumps({name: good[name] for name in good if name != key}))
        for value in (None, 3, "", "x", [], [1], {}, {"1": None}, {"0": "0"}, {"x": "0"}):
            texts.append(json.dumps(good | {key: value}))
    client = expertd.Client(served[1])
    for text in texts:
        path.write_text(text)
        with pytest.raises(ValueError, match=r"manifest|stripped|digest|fingerprint|missing"):
            expertd.from_pretrained(stripped, client)
    path.unlink()
    with pytest.raises(OSError, match="manifest"):
        expertd.from_pretrained(stripped, client)
