"""An F16 checkpoint gives the finite FP32 value where F16 arithmetic would overflow."""

import pytest
import torch
from checkpoints import load_oracle, moe_block, random_model, random_tokens
from oracle import worst_row
from programs import Server


def large_activation(experts, x):
    """Gate and up are both 300 in one channel, whose down weight is 2^-7."""
    width = experts.down_proj.shape[-1]
    x[:, 0] = 1
    experts.gate_up_proj[:, [0, width]] = 0
    experts.gate_up_proj[:, [0, width], 0] = 300
    experts.down_proj[:, :, 0] = 2**-7


def large_expert_output(experts, x):
    """The activation is 43,000, which F16 holds, and the output twice that."""
    large_activation(experts, x)
    experts.gate_up_proj[:, 0, 0] = 43_000 / 300
    experts.down_proj[:, :, 0] = 2


def large_input(_, x):
    x *= 2**18


def tiny_input(_, x):
    x *= 2**-30


@pytest.mark.parametrize("edit", [large_activation, large_expert_output, large_input, tiny_input])
def test_an_f16_layer_has_the_range_of_fp32(edit, device, tmp_path):
    model = random_model("olmoe", torch.float16)
    x = random_tokens(20)
    with torch.no_grad():
        edit(moe_block(model, 1).experts, x)
    model.save_pretrained(tmp_path)
    with Server(f"--model={tmp_path}", f"--device={device}") as server:
        info = server.describe()
        assert (info["compute_dtype"], info["formats"]) == ("F16", "F16")
        reply = server.forward(1, "--output_dtype=F32", "--return_routing", hidden_states=x)
    block = moe_block(load_oracle(tmp_path), 1)
    with torch.no_grad():
        # These inputs saturate the softmax or flatten it, so only the ids' weights are comparable.
        ids = reply["topk_ids"].long()
        scores = (x.float() @ block.gate.weight.T).softmax(-1)
        torch.testing.assert_close(scores.gather(1, ids), scores.topk(ids.shape[1]).values)
        expected = block.experts(x.float(), ids, scores.gather(1, ids))
    worst_row(reply["output"], expected)
