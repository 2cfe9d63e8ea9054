"""The options of each family's tiny model."""

import copy

import transformers

HIDDEN, WIDTH, EXPERTS, TOP_K = 160, 96, 12, 3

COMMON = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

MIXTRAL = {"intermediate_size": WIDTH, "num_local_experts": EXPERTS}
QWEN = {"intermediate_size": 32, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
GATED_SHARED = {"shared_expert_intermediate_size": 224}
GROUPED = {
    "intermediate_size": 32,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": EXPERTS,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
DEEPSEEK = GROUPED | {"first_k_dense_replace": 1, "n_shared_experts": 2, "q_lora_rank": 32}

# By model_type. Layer 1 is always MoE. These go through every sweep.
FAMILIES = {
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
    "gemma4": QWEN
    | {"enable_moe_block": True, "top_k_experts": TOP_K, "vocab_size_per_layer_input": 32},
    "glm4_moe": GROUPED | {"norm_topk_prob": False},
    "glm4_moe_lite": GROUPED,
    "glm_moe_dsa": DEEPSEEK,
    "gpt_oss": MIXTRAL,
    "granitemoe": MIXTRAL,
    "granitemoeshared": MIXTRAL | {"shared_intermediate_size": 224},
    "lfm2_moe": QWEN
    | {
        "num_dense_layers": 1,
        "layer_types": ["conv", "full_attention"],
        "routed_scaling_factor": 1.5,
    },
    "llama4": MIXTRAL | {"intermediate_size_mlp": 32, "interleave_moe_layer_step": 2},
    "minimax_m2": MIXTRAL,
    "mixtral": MIXTRAL,
    "muse_spark": MIXTRAL
    | {
        "moe_intermediate_size": 64,
        "moe_hidden_size": 288,
        "mlp_layer_types": ["dense", "sparse"],
        "output_multiplier": 0.7,
        "routed_scaling_factor": 1.5,
    },
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["mlp", "moe"],
        "moe_latent_size": 288,
        "moe_shared_expert_intermediate_size": 224,
    },
    "olmoe": {"intermediate_size": WIDTH, "num_experts": EXPERTS},
    "qwen2_moe": QWEN | GATED_SHARED | {"decoder_sparse_step": 2},
    "qwen3_5_moe": QWEN | GATED_SHARED,
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": QWEN | GATED_SHARED,
    "qwen3_vl_moe": QWEN,
}

# The rest have one test each. Their options that bear on the block differ from the defaults.
SECOND_IS_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
LOW_RANK = {"q_lora_rank": 32, "kv_lora_rank": 32}
INDEXER = {"index_n_heads": 2}
V3 = GROUPED | SECOND_IS_SPARSE | {"n_shared_experts": 2}
V3_BY_COUNT = GROUPED | {"first_k_dense_replace": 1, "n_shared_experts": 2}
V3_WITH_QWEN_SIZES = (
    QWEN | SECOND_IS_SPARSE | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
)
QWEN4 = (
    QWEN
    | GATED_SHARED
    | {"norm_topk_prob": False, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
)
CLAMPED = {"swiglu_limit": 0.7}
HY_V4 = V3 | LOW_RANK | INDEXER | CLAMPED
KOLIBRI = QWEN | GATED_SHARED
SMALL_SWA = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "unpadded_vocab_size": 32}
INKLING = SMALL_SWA | {
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": EXPERTS,
    "route_scale": 1.5,
}
INKLING2 = INKLING | {"mlp_gate_softcap": 0.7, "mlp_up_softcap": 1.5}
OTHER_FAMILIES = {
    "afmoe": QWEN | {"num_shared_experts": 1, "route_scale": 1.5},
    "aria": {
        "intermediate_size": 80,
        "moe_num_experts": EXPERTS,
        "moe_topk": TOP_K,
        "moe_num_shared_experts": 1,
    },
    "axk1": V3 | LOW_RANK,
    "axk2": V3 | LOW_RANK | INDEXER,
    "bailing_hybrid": V3_WITH_QWEN_SIZES
    | HYBRID
    | LOW_RANK
    | {
        "mlp_layer_types": ["sparse"] * 2,
        "expert_swiglu_limit_list": [0, 0.5],
        "share_expert_swiglu_limit_list": [0.3, 0],
    },
    "beam": V3_WITH_QWEN_SIZES,
    "cohere2_moe": SECOND_IS_SPARSE
    | {
        "intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "num_shared_experts": 2,
        "expert_selection_fn": "sigmoid",
    },
    "dbrx": {
        "d_model": HIDDEN,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {
            "ffn_hidden_size": WIDTH,
            "moe_num_experts": EXPERTS,
            "moe_top_k": TOP_K,
            "ffn_act_fn": {"name": "gelu"},
        },
    },
    "deepseek_ocr2": V3 | {"topk_method": "group_limited_greedy"},
    "deepseek_v4": CLAMPED
    | INDEXER
    | {
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "routed_scaling_factor": 2.5,
        "mlp_layer_types": ["hash_moe", "moe"],
        "q_lora_rank": 32,
        "o_lora_rank": 32,
        "o_groups": 2,
        "num_key_value_heads": 1,
    },
    "dots1": V3_BY_COUNT,
    "dots3_note": V3 | LOW_RANK | INDEXER | {"shared_experts_intermediate_size": 48},
    "ernie4_5_moe": {
        "intermediate_size": 32,
        "moe_intermediate_size": WIDTH,
        "moe_num_experts": EXPERTS,
        "moe_num_shared_experts": 1,
        "moe_norm_min": 0.5,
    },
    "exaone_moe": V3_WITH_QWEN_SIZES | {"num_shared_experts": 2},
    "flex_olmo": {"intermediate_size": WIDTH, "num_experts": EXPERTS, "norm_topk_prob": True},
    "flint": QWEN | GATED_SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "glm4v_moe": V3_BY_COUNT | {"head_dim": 128},
    "glm5_next": V3
    | LOW_RANK
    | INDEXER
    | {
        "swiglu_limit": 0.7,
        "linear_num_heads": 2,
        "layer_types": ["linear_attention", "indexed_attention"],
    },
    "granitemoe_swa": MIXTRAL | {"shared_intermediate_size": 224},
    "granitemoehybrid": MIXTRAL
    | HYBRID
    | {
        "shared_intermediate_size": 224,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "hunyuan_v1_moe": {"intermediate_size": WIDTH, "num_experts": EXPERTS, "head_dim": 32},
    "hy_v3": QWEN | {"num_shared_experts": 2, "router_scaling_factor": 1.5},
    "hy_v4": HY_V4 | {"hidden_act": "relu"},
    "hy_v4_vl": HY_V4,
    "inkling_mm_model": INKLING | SECOND_IS_SPARSE | {"intermediate_size": 32},
    "inkling2": INKLING2,
    "inkling2_loop": INKLING2
    | {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
        "scoring_func": "sqrtsoftplus",
    },
    "jamba": {
        "intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
    "kimi_k25": DEEPSEEK,
    "kimi_linear": V3_WITH_QWEN_SIZES | HYBRID | {"n_shared_experts": 2, "linear_num_heads": 2},
    "kolibri1": KOLIBRI,
    "kolibri1_1": KOLIBRI
    | {
        "mlp_only_layers": [0],
        "mlp_only_intermediate_size": 32,
        "index_num_heads": 1,
        "norm_topk_prob": True,
    },
    "laguna": QWEN
    | GATED_SHARED
    | {"moe_routed_scaling_factor": 1.5, "moe_router_logit_softcapping": 1.5},
    "lara_mini": QWEN | GATED_SHARED | HYBRID | {"norm_topk_prob": False},
    "longcat_flash": LOW_RANK
    | {
        "num_hidden_layers": 4,
        "ffn_hidden_size": 32,
        "expert_ffn_hidden_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "zero_expert_num": 4,
    },
    "mellum": QWEN | SECOND_IS_SPARSE | {"norm_topk_prob": False},
    "mimo_v2_flash": GROUPED | {"num_attention_heads": 4},
    "minicpm5_moe": V3,
    "minimax": MIXTRAL,
    "minimax_m3_vl": MIXTRAL
    | SECOND_IS_SPARSE
    | {
        "dense_intermediate_size": 32,
        "shared_intermediate_size": 224,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 0.7,
        "swiglu_alpha": 2.5,
    },
    "mistral4": V3_BY_COUNT | LOW_RANK | {"norm_topk_prob": False},
    "mistral_large4": V3 | INDEXER,
    "phimoe": MIXTRAL | {"num_experts_per_tok": 2},
    "qwen3_omni_moe": QWEN | {"norm_topk_prob": False, "decoder_sparse_step": 2},
    "qwen4_exp": QWEN4,
    "qwen4_moe": QWEN4 | HYBRID,
    "solar_open": GROUPED | {"n_shared_experts": 2},
    "step3p7": {
        "intermediate_size": 32,
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "share_expert_dim": 224,
        "moe_router_scaling_factor": 1.5,
        "num_sliding_attention_heads": 2,
        "sliding_window": 4,
        "mlp_layer_types": ["sparse"] * 2,
        "swiglu_limits": [0.5, None],
        "swiglu_limits_shared": [1.0, 0.3],
    },
    "unlimited_ocr": V3,
    "zaya": {"moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": 1},
}

# The families that are published inside a multimodal model, and its vision part.
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
}
SMALL_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
}
PIXTRAL = SMALL_VISION | {"model_type": "pixtral"}
INKLING2_VISION = SMALL_VISION | {"projection_hidden_dim": 32, "text_hidden_size": HIDDEN}
OCR_VISION = {
    "sam_config": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "mlp_dim": 32,
        "output_channels": 8,
        "downsample_channels": [8, 32],
    },
    "encoder_config": SMALL_VISION | {"vocab_size": 32, "num_key_value_heads": 2},
}
VISION = {
    "aria": SMALL_VISION | {"model_type": "idefics3_vision"},
    "deepseek_ocr2": OCR_VISION,
    "dots3_note": SMALL_VISION
    | {
        "moe_intermediate_size": 32,
        "pyramid_num_routed": [4],
        "adapter_in_dim": 32,
        "adapter_out_dim": HIDDEN,
    },
    "gemma4": None,
    "glm4v_moe": QWEN_VISION,
    "glm5_next": QWEN_VISION | {"projection_intermediate_size": 32},
    "hy_v4_vl": SMALL_VISION
    | {"num_key_value_heads": 2, "out_hidden_size": HIDDEN, "max_image_size": 64},
    "inkling_mm_model": {"n_layers": 3, "patch_size": 2, "temporal_patch_size": 2},
    "inkling2": INKLING2_VISION,
    "inkling2_loop": INKLING2_VISION | {"model_type": "inkling2_vision"},
    "kimi_k25": SMALL_VISION,
    "llama4": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
    },
    "minimax_m3_vl": SMALL_VISION,
    "mistral_large4": PIXTRAL,
    "muse_spark": SMALL_VISION,
    "qwen3_omni_moe": QWEN_VISION | {"deepstack_visual_indexes": []},
    "qwen4_exp": QWEN_VISION,
    "qwen4_moe": QWEN_VISION,
    "step3p7": SMALL_VISION,
    "unlimited_ocr": OCR_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "qwen3_vl_moe": QWEN_VISION | {"deepstack_visual_indexes": []},
}
OTHER_PARTS = {
    "inkling_mm_model": {"audio_config": {"n_mel_bins": 2, "mel_vocab_size": 2}},
    "dots3_note": {
        "audio_config": SMALL_VISION
        | {
            "num_key_value_heads": 2,
            "downsample_hidden_size": 8,
            "adapter_input_size": 32,
            "adapter_out_dim": HIDDEN,
        }
    },
    "kimi_k25": {"projection_hidden_size": 32},
    "minimax_m3_vl": {"projector_hidden_size": 32},
    "qwen3_omni_moe": {
        "audio_config": {
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
            "d_model": 32,
            "output_dim": HIDDEN,
            "downsample_hidden_size": 8,
        }
    },
    "muse_spark": {
        "audio_config": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": HIDDEN},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
}


def tiny_config(model_type, **overrides):
    options = COMMON | (FAMILIES | OTHER_FAMILIES)[model_type.removesuffix("_text")] | overrides
    if model_type in VISION:
        options = {"text_config": options, "vision_config": VISION[model_type]}
        options |= OTHER_PARTS.get(model_type, {})
    if model_type == "qwen3_omni_moe":
        options = {"thinker_config": options, "enable_audio_output": False}
    if model_type == "mistral4":  # It is published as the language model of another type.
        text = options | {"model_type": model_type}
        model_type, options = "mistral3", {"text_config": text, "vision_config": PIXTRAL}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
