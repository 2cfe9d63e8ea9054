"""Unusual checkpoints, given to transformers and to expertd: both refuse, or both agree.

EXPERTD_SEEDS=FIRST-LAST runs other seeds than the usual few."""

import os
import random

import pytest
import torch
import transformers
from checkpoints import auto_class, moe_block, moe_layers, random_model, random_tokens
from edits import EDITS, LAYOUTS, Checkpoint
from families import FAMILIES
from oracle import check_block, served_layers
from programs import Server

FIRST, LAST = map(int, os.environ.get("EXPERTD_SEEDS", "0-49").split("-"))
MODEL_TYPES = [*FAMILIES, "gemma4_text", "llama4_text", "qwen3_5_moe_text"]

# Other shapes for a model that has the option. A width of 80 or 160 makes a tensor square.
SHAPES = {
    "first_k_dense_replace": [0, 2],
    "intermediate_size": [80, 160],
    "moe_intermediate_size": [33, 80, 160],
    "moe_latent_size": [None],
    "moe_shared_expert_intermediate_size": [0],
    "n_shared_experts": [0],
    "shared_expert_intermediate_size": [0],
    "shared_intermediate_size": [0],
}


def save_unusual_model(model_type, rng, folder):
    options = {"num_hidden_layers": 3}
    for key, value in FAMILIES[model_type.removesuffix("_text")].items():
        if key.endswith(("layer_types", "block_type")):
            options[key] = [*value, value[-1]]
        elif key in SHAPES and rng.random() < 0.4:
            options[key] = rng.choice(SHAPES[key])
    random_model(model_type, **options).save_pretrained(
        folder, save_original_format=rng.random() < 0.7
    )
    return options


def load_with_transformers(folder):
    """The model and the tensors that it lacks. Raises if it fails to load or a block to run."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    x = random_tokens(2).float()[None]
    for layer in moe_layers(model):
        inputs = [x, x] if "gemma4" in config.model_type else [x]
        moe_block(model, layer)(*inputs)
    return model, report["missing_keys"]


def is_whole_in_its_blocks(model, missing):
    """The rest of the model is the caller's to load, and to refuse."""
    in_blocks = ("expert", ".gate.", ".router.", "correction_bias", "shared_mlp", "latent_proj")
    return moe_layers(model) and not any(part in name for name in missing for part in in_blocks)


def routes_are_defined(config):
    """If the kept groups have too few experts, torch.topk makes some up, and expertd refuses."""
    if getattr(config, "topk_method", None) == "greedy" or not hasattr(type(config), "n_group"):
        return True
    kept = config.n_routed_experts // config.n_group * config.topk_group
    return kept >= config.num_experts_per_tok


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_both_refuse_or_both_agree(seed, tmp_path):
    rng = random.Random(seed)
    model_type = MODEL_TYPES[seed % len(MODEL_TYPES)]
    print(model_type, save_unusual_model(model_type, rng, tmp_path))
    checkpoint = Checkpoint(tmp_path)
    edits = rng.sample(EDITS, rng.randint(1, 3))
    for edit in sorted(edits, key=EDITS.index):
        print(edit.__name__, edit(checkpoint, rng))
    layout = rng.choice(LAYOUTS)
    print(layout)
    checkpoint.write(rng, layout)

    flags = [f"--model={tmp_path}", "--device=cpu"]
    try:
        model, missing = load_with_transformers(tmp_path)
        loads = is_whole_in_its_blocks(model, missing)
    except Exception as error:
        print("transformers:", repr(error))
        loads = False
    if not loads or not routes_are_defined(model.config.get_text_config()):
        # One line, with no "ready" before it.
        with pytest.raises(AssertionError, match=r"did not start:\nexpertd: .*\n$"), Server(*flags):
            pass
        print("both refuse")
        return
    with Server(*flags) as server:
        assert served_layers(server) == moe_layers(model)
        for layer in moe_layers(model):
            check_block(server, layer, moe_block(model, layer), random_tokens(16))
    print("both agree")
