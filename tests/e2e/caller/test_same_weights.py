"""from_pretrained accepts only servers with its own MoE weights and config, and finds out once."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import expertd
import pytest
import torch
import transformers
from checkpoints import edit_config, edit_tensors, load_oracle, random_model
from programs import strip
from remote_models import TOKENS, check_logits, load, serve

BLOCK = "model.layers.1.mlp"


def prune_experts(tensors):
    for name, tensor in tensors.items():
        if re.search(r"\.experts\.\d+\.up_proj", name):
            tensor[-len(tensor) // 4 :] = 0


def flip_last_bit(name):
    return lambda tensors: (
        tensors[f"{BLOCK}.{name}"].view(torch.uint8).view(-1)[-2:-1].bitwise_xor_(1)
    )


EDITS = {
    "router-rows": lambda tensors: tensors[f"{BLOCK}.gate.weight"][:3].zero_(),
    "pruned": prune_experts,
    "expert-bit": flip_last_bit("experts.11.down_proj.weight"),
    "shared-bit": flip_last_bit("shared_experts.up_proj.weight"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A checkpoint, and its server's address."""
    folder = tmp_path_factory.mktemp("deepseek")
    random_model("deepseek_v3").save_pretrained(folder)
    with serve(folder) as server:
        yield folder, server.target


@pytest.fixture
def copy(served, tmp_path):
    return shutil.copytree(served[0], tmp_path / "copy")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTD_DIGEST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def refused():
    return pytest.raises((expertd.Error, ValueError), match=r"fingerprint|digest|weights")


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_any_byte_is_refused(edit, served, copy, tmp_path):
    _, target = served
    load(copy, target)  # What this caches must not outlive the edit.
    edit_tensors(copy, EDITS[edit])
    for folder in (copy, strip(copy, tmp_path / "stripped")):
        with refused():
            expertd.from_pretrained(folder, expertd.Client(target))
    with refused():
        expertd.from_pretrained(copy, target)


def test_experts_that_were_pruned_by_their_selection_biases_are_refused(tmp_path):
    model = random_model("deepseek_v3", n_routed_experts=128, moe_intermediate_size=32)
    model.save_pretrained(tmp_path / "whole")
    model.model.layers[1].mlp.gate.e_score_correction_bias[64:] = -1e4
    model.save_pretrained(tmp_path / "pruned")
    with serve(tmp_path / "whole") as server, refused():
        load(tmp_path / "pruned", expertd.Client(server.target))


def test_a_replica_with_other_weights_is_never_used(served, copy):
    edit_tensors(copy, prune_experts)
    expected = load(*served)(TOKENS).logits
    with serve(copy) as other, serve(served[0]) as right:
        model = load(served[0], f"{other.target},{right.target}")
        assert torch.equal(model(TOKENS).logits, expected)
        right.kill()
        with pytest.raises(expertd.Error):
            model(TOKENS)


@pytest.mark.parametrize("own_client", [False, True])
def test_a_server_that_restarts_with_other_weights_is_not_used(served, copy, own_client):
    edit_tensors(copy, prune_experts)
    with serve(served[0]) as first:
        model = load(served[0], expertd.Client(first.target) if own_client else first.target)
    with serve(copy, f"--listen={first.target}"), pytest.raises(expertd.Error):
        model(TOKENS)


@pytest.mark.parametrize(
    "change",
    [
        {"num_experts_per_tok": 6},
        {"hidden_act": "gelu"},
        {"n_routed_experts": 8},
        {"routed_scaling_factor": 1.25},
        {"norm_topk_prob": False},
        {"topk_group": 3},
        {"n_shared_experts": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_to_the_blocks_config_is_refused_however_it_is_made(
    change, served, copy, tmp_path
):
    folder, target = served
    stripped = strip(folder, tmp_path / "stripped")
    edit_config(copy, **change)
    config = transformers.AutoConfig.from_pretrained(copy)
    for checkpoint in (folder, stripped):
        for options in (change, {"config": config}, {"config": copy}):
            with pytest.raises(ValueError, match="servers run the checkpoint's own"):
                load(checkpoint, target, **options)
    edit_config(stripped, **change)
    with pytest.raises(ValueError, match="servers run the checkpoint's own"):
        load(stripped, target)
    with pytest.raises(ValueError, match=r"fingerprint|config\.json"):
        load(copy, expertd.Client(target))


def test_a_nested_config_is_checked_and_may_change_outside_the_blocks(tmp_path):
    random_model("qwen3_vl_moe").save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        with pytest.raises(ValueError, match="makes num_experts_per_tok 6"):
            load(tmp_path, server.target, text_config={"num_experts_per_tok": 6})
        options = {"text_config": {"num_hidden_layers": 1, "rms_norm_eps": 0.5}}
        remote = expertd.from_pretrained(tmp_path, server.target, dtype=torch.float32, **options)
        check_logits(remote, type(remote).from_pretrained(tmp_path, dtype=torch.float32, **options))


def test_weights_that_the_digests_do_not_cover_are_refused(served, copy):
    folder, target = served
    for option in ({"variant": "tuned"}, {"key_mapping": {"a": "b"}}, {"use_safetensors": False}):
        with pytest.raises(ValueError, match=next(iter(option))):
            load(folder, target, **option)
    edit_config(copy, expertd_fingerprint=expertd.Client(target).describe().fingerprint)
    with pytest.raises(ValueError, match="marked as stripped, but holds"):
        load(copy, target)


def test_the_weights_that_the_config_names_are_the_ones_checked(served, copy):
    shutil.copy(copy / "model.safetensors", copy / "chosen.safetensors")
    edit_tensors(copy, prune_experts)
    edit_config(copy, transformers_weights="chosen.safetensors")
    check_logits(load(copy, served[1]), load_oracle(copy))
    shutil.copy(copy / "model.safetensors", copy / "chosen.safetensors")
    with refused():
        load(copy, expertd.Client(served[1]))


def bytes_read_by(function, *arguments):
    """Through read(2), by which weights are hashed. transformers maps the caller's own."""

    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    function(*arguments)
    return so_far() - before


ONE_EXPERT = 3 * 160 * 96 * 2


def test_a_second_load_reads_no_expert(served, copy, cache):
    load(*served)  # Imports are read too.
    assert bytes_read_by(load, copy, served[1]) > 12 * ONE_EXPERT
    assert bytes_read_by(load, copy, served[1]) < ONE_EXPERT


def test_a_damaged_or_unwritable_cache_costs_only_time(served, copy, cache):
    load(copy, served[1])
    (entry,) = cache.iterdir()
    good = entry.read_bytes()
    fingerprint = expertd.Client(served[1]).describe().fingerprint.encode()
    for damaged in (b"", b"\xff" * 9, good[:-5], good.replace(fingerprint, fingerprint[::-1])):
        entry.write_bytes(damaged)
        load(copy, served[1])
        assert entry.read_bytes() == good
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    load(copy, served[1])


def overwrite_an_expert(path):
    with path.open("r+b") as file:
        file.seek(middle_of_an_expert(path))
        file.write(b"\1\2\3\4")


def middle_of_an_expert(path):
    contents = path.read_bytes()
    size = int.from_bytes(contents[:8], "little")
    start = re.search(
        rb'experts\.3\.up_proj\.weight".*?"data_offsets":\[(\d+)', contents[: 8 + size]
    )
    return 8 + size + int(start[1]) + 1000


def test_an_edit_in_place_that_keeps_the_size_and_the_mtime_is_seen(served, copy, cache):
    path = copy / "model.safetensors"
    load(copy, served[1])
    before = path.stat()
    overwrite_an_expert(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with refused():
        load(copy, expertd.Client(served[1]))


def test_an_edit_within_a_tick_of_a_coarse_clock_is_seen(served, copy, cache, monkeypatch):
    from expertd._checkpoint_files import Stamp

    def in_whole_seconds(path):
        *rest, modified, changed = exact(path)
        return Stamp(*rest, modified // 10**9 * 10**9, changed // 10**9 * 10**9)

    exact = Stamp.of
    monkeypatch.setattr(Stamp, "of", in_whole_seconds)
    (copy / "model.safetensors").touch()
    load(copy, served[1])
    overwrite_an_expert(copy / "model.safetensors")
    with refused():
        load(copy, expertd.Client(served[1]))


def test_an_edit_during_the_load_is_refused_and_not_cached(served, copy, cache, monkeypatch):
    identify = expertd._checkpoint.identify

    def identify_and_edit(folder):
        identity = identify(folder)
        overwrite_an_expert(copy / "model.safetensors")
        return identity

    monkeypatch.setattr(expertd._checkpoint, "identify", identify_and_edit)
    with pytest.raises(ValueError, match="changed while"):
        load(copy, served[1])
    assert not cache.exists()


def test_the_check_needs_neither_torch_nor_transformers(served):
    program = """
import pathlib, sys, expertd
from expertd import _checkpoint_files, _identity
folder = pathlib.Path(sys.argv[1])
identity = _identity.identify(_checkpoint_files.CheckpointFiles.find(folder))
config = (folder / "config.json").read_text()
_identity.check_servers(expertd.Client(sys.argv[2]), identity, config, [1])
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, *served], check=True)
