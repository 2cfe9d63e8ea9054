"""Blocks that transformers lacks, against their formulas written out in PyTorch."""

import json

import pytest
import torch
from checkpoints import random_tokens
from families import EXPERTS, HIDDEN, TOP_K, WIDTH
from oracle import check_checkpoint, worst_row
from programs import Server, refusal
from safetensors.torch import save_file

LATENT = 224
SIZES = {
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "num_hidden_layers": 2,
}
MUSE_SPARK = {
    "model_type": "muse_spark",
    "text_config": SIZES
    | {
        "model_type": "muse_spark_text",
        "mlp_layer_types": ["dense", "sparse"],
        "moe_hidden_size": LATENT,
        "output_multiplier": 0.5,
        "rms_norm_eps": 0.25,
        "post_norm_eps": 0.125,
    },
}
SPELLED_OUT = SIZES | {
    "model_type": "expertd",
    "moe_layers": [1],
    "logit_scale": 0.5,
    "scoring_func": "sigmoid",
    "selection_bias": True,
    "norm_topk_prob": True,
    "moe_latent_size": LATENT,
    "latent_norm": True,
    "latent_norm_eps": 0.25,
    "latent_norm_gain": True,
    "latent_norm_gain_center": 1,
    "output_norm": True,
    "output_norm_eps": 0.125,
    "output_norm_gain": True,
    "output_norm_gain_center": 1,
    "gain_before_output_norm": True,
}


def save_layer(folder, config, prefix, shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    tensors = {
        name: (torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.3)).to(dtype)
        for name, shape in shapes.items()
    }
    save_file({prefix + name: t for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return {name: t.float() for name, t in tensors.items()}


def normalized(a, epsilon):
    return a / (a.square().mean(-1, keepdim=True) + epsilon).sqrt()


@pytest.mark.parametrize("config", [MUSE_SPARK, SPELLED_OUT], ids=lambda c: c["model_type"])
def test_a_latent_block_with_norms_follows_its_formula(config, device, tmp_path):
    shapes = {
        "gate.weight": (EXPERTS, HIDDEN),
        "gate.e_score_correction_bias": (EXPERTS,),
        "pre_expert_proj.weight": (LATENT, HIDDEN),
        "pre_expert_norm.weight": (LATENT,),
        "experts.gate_up_proj": (EXPERTS, 2 * WIDTH, LATENT),
        "experts.down_proj": (EXPERTS, LATENT, WIDTH),
        "experts.post_expert_norm.weight": (LATENT,),
        "post_expert_proj.weight": (HIDDEN, LATENT),
    }
    tensors = save_layer(tmp_path, config, "model.language_model.layers.1.mlp.", shapes)
    router, bias, into, latent_gain, gate_up, down, output_gain, out_of = tensors.values()

    def routed(v, ids, weights):
        gate, up = torch.einsum("tkod,td->tko", gate_up[ids], v).chunk(2, -1)
        a = torch.einsum("tkdi,tki->tkd", down[ids], gate * gate.sigmoid() * up)
        return (weights[..., None] * normalized((1 + output_gain) * a, 0.125)).sum(1)

    def block(x):
        scores = (0.5 * x[0] @ router.T).sigmoid()
        ids = (scores + bias).topk(TOP_K).indices
        weights = scores.gather(1, ids)
        v = (1 + latent_gain) * normalized(x[0] @ into.T, 0.25)
        return routed(v, ids, weights / weights.sum(1, keepdim=True)) @ out_of.T

    check_checkpoint(tmp_path, device, block)
    v, ids, weights = random_tokens(7, LATENT), torch.randint(EXPERTS, (7, 5)), torch.rand(7, 5)
    with Server(f"--model={tmp_path}", f"--device={device}") as server:
        reply = server.forward(
            1, "--routed_only", hidden_states=v, topk_ids=ids, topk_weights=weights
        )
    worst_row(reply["output"], routed(v.float(), ids, weights))


KIMI_K3 = {
    "model_type": "kimi_k3",
    "text_config": SIZES
    | {
        "model_type": "kimi_linear",
        "first_k_dense_replace": 1,
        "hidden_act": "situ",
        "activation_situ_beta": 0.7,
        "activation_situ_linear_beta": 1.5,
        "num_shared_experts": 1,
        "routed_expert_hidden_size": LATENT,
        "latent_moe_use_norm": True,
        "rms_norm_eps": 0.125,
        "routed_scaling_factor": 2.0,
    },
}


def test_kimi_k3_follows_its_formula_and_is_not_summed_over_shards(device, tmp_path):
    shapes = {
        "gate.weight": (EXPERTS, HIDDEN),
        "gate.e_score_correction_bias": (EXPERTS,),
        "routed_expert_down_proj.weight": (LATENT, HIDDEN),
        "routed_expert_norm.weight": (LATENT,),
        "routed_expert_up_proj.weight": (HIDDEN, LATENT),
    }
    shared = [f"shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")]
    routed = [[f"experts.{e}.w{number}.weight" for number in (1, 3, 2)] for e in range(EXPERTS)]
    for names, size in [(shared, HIDDEN), *((names, LATENT) for names in routed)]:
        shapes |= zip(names, [(WIDTH, size), (WIDTH, size), (size, WIDTH)], strict=True)
    prefix = "language_model.model.layers.1.block_sparse_moe."
    tensors = save_layer(tmp_path, KIMI_K3, prefix, shapes)
    router, bias, into, gain, out_of, *_ = tensors.values()

    def expert(names, v):
        gate, up, down = (tensors[name] for name in names)
        g, u = v @ gate.T, v @ up.T
        return (0.7 * (g / 0.7).tanh() * g.sigmoid() * 1.5 * (u / 1.5).tanh()) @ down.T

    def block(x):
        scores = (x[0] @ router.T).sigmoid()
        ids = (scores + bias).topk(TOP_K).indices
        weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
        weights *= 2 / weights.sum(1, keepdim=True)
        total = sum(weights[:, e, None] * expert(routed[e], x[0] @ into.T) for e in range(EXPERTS))
        return (gain * normalized(total, 0.125)) @ out_of.T + expert(shared, x[0])

    check_checkpoint(tmp_path, device, block)
    with Server(f"--model={tmp_path}", f"--device={device}", "--experts=0-5") as shard:
        arguments = shard.forward_arguments(1, {"hidden_states": random_tokens(1)})
        assert "norm on the sum" in refusal("expertctl", *arguments, "--allow_partial")


def test_a_layer_routed_by_its_caller_follows_its_formula(device, tmp_path):
    config = SIZES | {
        "model_type": "expertd",
        "num_hidden_layers": 1,
        "scoring_func": "none",
        "norm_topk_prob": True,
        "norm_topk_eps": 0.5,
        "routed_scaling_factor": 2,
        "per_expert_scale": True,
        "skip_nonpositive_scores": True,
        "hidden_act": "tanh",
        "gated": False,
    }
    shapes = {
        "gate.weight": (EXPERTS, HIDDEN),
        "router.per_expert_scale": (EXPERTS,),
        "experts.up_proj": (EXPERTS, WIDTH, HIDDEN),
        "experts.down_proj": (EXPERTS, HIDDEN, WIDTH),
    }
    tensors = save_layer(tmp_path, config, "model.layers.0.mlp.", shapes, torch.float16)
    _, scales, up, down = tensors.values()
    x = random_tokens(40, dtype=torch.float16)
    scores, ids = torch.rand(40, EXPERTS).half(), torch.randint(1, EXPERTS, (40, 4))
    scores[:, 0], ids[:, 1] = -0.25, 0
    with Server(f"--model={tmp_path}", f"--device={device}") as server:
        output = server.forward(0, hidden_states=x, router_logits=scores, topk_ids=ids)["output"]
    chosen = scores.float().gather(1, ids)
    weights = chosen.relu() / (chosen.sum(1, keepdim=True) + 0.5) * 2 * scales[ids]
    h = torch.einsum("tkih,th->tki", up[ids], x.float()).tanh()
    worst_row(output, torch.einsum("tk,tkhi,tki->th", weights, down[ids], h))
