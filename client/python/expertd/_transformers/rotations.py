"""compressed-tensors' transforms, such as QuIP's and SpinQuant's. The caller runs none of them."""

import re
from typing import Any

# A transform's matrix and permutation within attention, as in "self_attn.R3_q_attn.weight".
ATTENTION_TENSOR = re.compile(r"_(q_attn|k_cache)\.(weight|perm)$")

_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_ORTHOGONAL_TYPES = ("hadamard", "random-hadamard")


def refuse_online_transforms(quantization_config: dict[str, Any]) -> None:
    """Raises unless the model gives the same result without the transforms of its activations."""
    schemes = (quantization_config.get("transform_config") or {}).get("config_groups") or {}
    for name, scheme in schemes.items():
        steps = scheme.get("apply") or ()
        online = [step for step in steps if step.get("location") not in _FOLDED_INTO_WEIGHTS]
        if online and not _cancel_in_attention(scheme, online):
            raise ValueError(
                f"transform_config: '{name}' transforms activations at the location "
                f"'{online[0].get('location')}' as the model runs, which is not supported"
            )


def _cancel_in_attention(scheme: dict[str, Any], steps: list[dict[str, Any]]) -> bool:
    """One orthogonal matrix on both queries and keys leaves their products as they were."""
    if scheme.get("type") not in _ORTHOGONAL_TYPES or scheme.get("requires_grad"):
        return False
    by_location = {step.get("location"): step | {"location": None} for step in steps}
    is_pair = len(steps) == 2 and by_location.keys() == {"q_attn", "k_cache"}
    return is_pair and by_location["q_attn"] == by_location["k_cache"]
