"""A trained model and a full-size layer against transformers. Both need gigabytes of disk and
memory, so they run only when EXPERTD_LARGE_TESTS is set. `pytest -s` shows their figures."""

import os

import huggingface_hub
import pytest
import torch
import transformers
from checkpoints import load_oracle, moe_block, random_model, random_tokens
from oracle import check_block
from programs import Server

pytestmark = pytest.mark.skipif(
    "EXPERTD_LARGE_TESTS" not in os.environ, reason="EXPERTD_LARGE_TESTS is not set"
)

PROMPT = (
    "A Mixture-of-Experts layer sends each token to a few of many small networks. Explain to a "
    "new engineer why that saves arithmetic but not memory, then write a Python function that "
    "returns the 8 largest of 128 numbers, and translate its docstring into French."
)


def test_a_trained_model_agrees_on_a_real_prompt(device):
    folder = huggingface_hub.snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
    model = load_oracle(folder)
    blocks = [moe_block(model, layer) for layer in range(model.config.num_hidden_layers)]
    inputs = {}
    for block in blocks:
        block.register_forward_pre_hook(lambda b, args: inputs.update({b: args[0][0]}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": PROMPT}]
    with torch.no_grad():
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt"))

    with Server(f"--model={folder}", f"--device={device}") as server:
        results = [check_block(server, i, b, inputs[b].bfloat16()) for i, b in enumerate(blocks)]
    errors, near_ties = zip(*results, strict=True)
    rows = sum(len(x) for x in inputs.values())
    print(f"{rows} rows, worst error {max(errors):.4f}, {sum(near_ties)} near ties")


def test_a_full_size_qwen3_layer_agrees(device, tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
    random_model("qwen3_moe", num_experts_per_tok=8, **sizes).save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    with Server(f"--model={tmp_path}", f"--device={device}") as server:
        for tokens in (1, 64, 4096):
            error, near_ties = check_block(server, 1, block, random_tokens(tokens, 2048))
            print(f"{tokens} rows, worst error {error:.4f}, {near_ties} near ties")
