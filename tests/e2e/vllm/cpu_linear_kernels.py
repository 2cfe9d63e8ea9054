"""Stand-ins for vLLM 0.36's compiled products with INT4 and NVFP4 weights. They decode the weights
as vLLM has loaded them, and have nothing to do with expertd."""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils, quant_utils


def register():
    linear.CPUWNA16LinearKernel._process_gptq_weights_w4a16 = decode_int4
    linear.CPUWNA16LinearKernel.apply_weights = multiply
    # vLLM gives NVFP4 with 16-bit activations to Marlin, whatever the platform.
    marlin = linear.MarlinNvFp4LinearKernel
    marlin.is_supported = classmethod(lambda *_: (True, None))
    marlin.process_weights_after_loading = decode_nvfp4
    marlin.apply_weights = multiply


def decode_int4(kernel, layer):
    packed, scales, packed_zeros = kernel._get_weight_params(layer)
    kind = kernel.config.weight_type
    codes = quant_utils.unpack_quantized_values_into_int32(packed, kind, 0)  # [inputs, outputs]
    zeros = kind.bias
    if packed_zeros is not None:
        zeros = quant_utils.unpack_quantized_values_into_int32(packed_zeros, kind, 1)[:, None]
    groups = codes.unflatten(0, (len(scales), -1))
    layer.decoded = ((groups - zeros) * scales[:, None].float()).flatten(0, 1).T


def decode_nvfp4(kernel, layer):
    codes = nvfp4_emulation_utils.break_fp4_bytes(layer.weight.data, torch.float32)
    scales = layer.weight_scale.float() * layer.weight_global_scale
    layer.decoded = codes * scales.repeat_interleave(16, 1)


def multiply(kernel, layer, x, bias=None):
    return torch.nn.functional.linear(x, layer.decoded.to(x.dtype), bias)
