"""A vLLM plugin with which its CUDA wheel runs on a CPU. It stands in for the CPU build's compiled
kernels, in plain torch, and has nothing to do with expertd."""

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def register():
    import vllm
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.models import registry
    from vllm.v1.worker.gpu.sample import logprob

    if vllm.__version__.startswith("0.26."):
        from vllm import _custom_ops as ops
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False
        torch.ops._C.silu_and_mul = None  # It is looked up, but not called.
        ops.topk_softmax = topk_softmax
        torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
    else:
        import cpu_linear_kernels
        from vllm import _cpu_ops as ops

        cpu_linear_kernels.register()
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attend
    # Triton's interpreter is too slow for a real vocabulary.
    logprob.compute_token_logprobs = lambda x, ids: x.float().log_softmax(-1).gather(-1, ids.long())
    # So local experts can be loaded, though not run.
    UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
    # Otherwise each architecture costs another import of vLLM.
    registry._run_in_subprocess = lambda function: function()


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, tokens in a block, head size]."""
    block_size = key_cache.shape[2]
    rows = (slots >= 0).nonzero().flatten()
    blocks, offsets = slots[rows] // block_size, slots[rows] % block_size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    assert options["causal"]
    assert options["alibi_slopes"] is None
    assert not options["softcap"]
    window = torch.tensor(options["sliding_window"]).max()
    assert window < 0 or window >= seq_lens.max(), "sliding windows are not implemented"
    group = query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        blocks = options["block_table"][request, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(group, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.float().mT * options["scale"]
        future = torch.arange(length) > torch.arange(length - (end - start), length)[:, None]
        scores = scores.masked_fill(future, -torch.inf)
        if (sinks := options["s_aux"]) is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], dim=-1)
        output[start:end] = (scores.softmax(-1)[..., :length] @ values.float()).transpose(0, 1)


def topk_softmax(weights, ids, _, logits, renormalize, *__, **___):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def compute_slot_mapping(query_start_loc, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(requests)]
    blocks = block_table[requests, positions // block_size]
    slots[: len(requests)] = blocks * block_size + positions % block_size
