"""Every family against transformers, through the real server and client."""

import expertd
import pytest
import torch
from checkpoints import (
    edit_config,
    edit_tensors,
    is_routed_by_caller,
    load_oracle,
    moe_block,
    moe_layers,
    random_model,
    random_tokens,
)
from families import FAMILIES, OTHER_FAMILIES
from oracle import check_block, check_checkpoint, check_experts, served_layers, worst_row
from programs import Server, strip
from remote_models import TOKENS, check_logits, load, serve

TEXT_ONLY = ["gemma4_text", "llama4_text", "qwen3_5_moe_text"]


def check_saved(folder, device, dtype=torch.bfloat16):
    return check_checkpoint(folder, device, moe_block(load_oracle(folder), 1), dtype)


@pytest.mark.parametrize("family", [*FAMILIES, *TEXT_ONLY])
def test_a_family_agrees_with_transformers(family, device, tmp_path):
    random_model(family).save_pretrained(tmp_path, max_shard_size="300KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert check_saved(tmp_path, device)["family"] == family.removesuffix("_text")


FAMILY_OF_TEXT = {"inkling_mm_model": "inkling", "kimi_k25": "deepseek_v3"}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_another_family_agrees_on_the_server_and_as_a_whole(family, device, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    local = load_oracle(tmp_path)
    with Server(f"--model={tmp_path}", f"--device={device}") as server, torch.no_grad():
        assert server.describe()["family"] == FAMILY_OF_TEXT.get(family, family)
        assert served_layers(server) == moe_layers(local)
        for layer in moe_layers(local):
            block = moe_block(local, layer)
            check = check_experts if is_routed_by_caller(block) else check_block
            check(server, layer, block, random_tokens(40))
        remote = load(tmp_path, server.target)
        assert type(remote) is type(local)
        check_logits(*(getattr(model, "thinker", model) for model in (remote, local)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "cohere2_moe",
            {"expert_selection_fn": "softmax", "shared_expert_combination_strategy": "sum"},
        ),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("gpt_oss", {"intermediate_size": 160}),  # As published, down is square.
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("llama4", {"intermediate_size": 80, "num_experts_per_tok": 1}),  # gate_up is square.
        ("mixtral", {"hidden_act": "gelu"}),
        ("nemotron_h", {"moe_latent_size": None}),
    ],
)
def test_other_options_agree_with_transformers(family, options, device, tmp_path):
    random_model(family, **options).save_pretrained(tmp_path)
    check_saved(tmp_path, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_agree_with_transformers(dtype, device, tmp_path):
    random_model("qwen2_moe", dtype).save_pretrained(tmp_path)
    check_saved(tmp_path, device, dtype)


def test_kimi_is_deepseek_v3_under_another_name_and_root(device, tmp_path):
    model = random_model("deepseek_v3", n_group=1, topk_group=1)
    model.save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_config(tmp_path, model_type="kimi_k2")
    assert check_checkpoint(tmp_path, device, block)["family"] == "kimi_k2"
    text_config = model.config.to_dict() | {"model_type": "kimi_k2"}
    edit_config(tmp_path, model_type="kimi_k25", text_config=text_config, hidden_size=1)
    edit_tensors(tmp_path, lambda t: t.update({f"language_model.{n}": t.pop(n) for n in list(t)}))
    check_checkpoint(tmp_path, device, block)


@pytest.mark.parametrize("family", ["axk1", "deepseek_v4", "inkling_mm_model"])
def test_the_callers_part_of_a_block_survives_stripping_and_saving(family, tmp_path):
    random_model(family).save_pretrained(tmp_path / "whole")
    with serve(tmp_path / "whole") as server, torch.no_grad():
        whole = load(tmp_path / "whole", server.target)
        whole.save_pretrained(tmp_path / "saved")
        for folder in (strip(tmp_path / "whole", tmp_path / "stripped"), tmp_path / "saved"):
            assert torch.equal(load(folder, server.target)(TOKENS).logits, whole(TOKENS).logits)


def test_a_layers_own_options_are_part_of_the_models_identity(tmp_path):
    random_model("bailing_hybrid").save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        for limits in ([0, 0.25], [0, 0]):
            with pytest.raises(
                ValueError, match=r"config makes layers\.1\.(swiglu_limit|hidden_act)"
            ):
                load(tmp_path, server.target, expert_swiglu_limit_list=limits)
        edit_config(tmp_path, expert_swiglu_limit_list=[0, 0.25])
        with pytest.raises(expertd.Error, match="fingerprint"):
            load(tmp_path, server.target)


def test_deepseek_v41_has_the_experts_of_v4_and_leaves_every_router_to_the_caller(tmp_path):
    model = random_model("deepseek_v4", mlp_layer_types=["hash_moe"] * 2)
    model.save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_config(tmp_path, model_type="deepseek_v41", text_config=model.config.to_dict())
    edit_tensors(tmp_path, lambda t: t.update({"layers.1.ffn.gate.bias_vl": torch.ones(12)}))
    with serve(tmp_path) as server, torch.no_grad():
        check_experts(server, 1, block, random_tokens(40))


def test_qwen3_vl_is_read_in_either_orientation(device, tmp_path):
    def transpose(tensors):
        tensors.update({n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n})

    random_model("qwen3_vl_moe").save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_tensors(tmp_path, transpose)
    check_checkpoint(tmp_path, device, block)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        "granitemoeshared",
        "lfm2_moe",
        "minimax_m2",
        "mixtral",
        "nemotron_h",
        "qwen3_moe",
    ],
)
def test_published_and_in_memory_names_give_the_same_model(family, tmp_path):
    answers = []
    for published in (True, False):
        folder = tmp_path / str(published) / "model"  # The folder names the model.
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
