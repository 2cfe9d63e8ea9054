"""Every family against transformers, through the real server and client."""

import pytest
import torch
from checkpoints import FAMILIES, load_oracle, moe_block, random_model, random_tokens
from oracle import check_block, worst_row
from programs import Server


def check_checkpoint(folder, device, dtype=torch.bfloat16):
    block = moe_block(load_oracle(folder), 1)
    with Server(f"--model={folder}", f"--device={device}") as server:
        for tokens in (1, 300):
            check_block(server, 1, block, random_tokens(tokens, dtype=dtype))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(family, device, tmp_path):
    random_model(family).save_pretrained(tmp_path, max_shard_size="300KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    check_checkpoint(tmp_path, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_agree_with_transformers(dtype, device, tmp_path):
    random_model("olmoe", dtype).save_pretrained(tmp_path)
    check_checkpoint(tmp_path, device, dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_published_and_in_memory_names_give_the_same_model(family, tmp_path):
    answers = []
    for published in (True, False):
        folder = tmp_path / str(published)
        random_model(family).save_pretrained(folder, save_original_format=published)
        with Server(f"--model={folder}", "--device=cpu") as server:
            output = server.forward(1, hidden_states=random_tokens(5))["output"]
            answers.append((server.describe(), output.tolist()))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("fault", [0.5, float("nan"), float("inf")])
def test_the_comparison_catches_one_bad_value(fault):
    expected = torch.ones(1000, 64)
    actual = expected * 1.01
    assert worst_row(actual, expected) == pytest.approx(0.01)
    actual[500, 3] = fault
    with pytest.raises(AssertionError, match="row 500"):
        worst_row(actual, expected)
