"""Which library a caller's value belongs to."""

import sys

import numpy as np

from ._buffers import Arrays, Kind

# By exact type, since a look-up is quicker than isinstance.
KINDS: dict[type, Kind] = {np.ndarray: Arrays()}


def kind_of(name: str, value: object) -> Kind:
    if kind := KINDS.get(type(value)):
        return kind
    # A caller who has a tensor has imported torch, and no other should have to.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from ._torch_buffers import TENSORS

        return KINDS.setdefault(type(value), TENSORS)
    if isinstance(value, np.ndarray):
        return KINDS[np.ndarray]
    raise TypeError(f"{name}: expected a torch tensor or a NumPy array, got {type(value).__name__}")
