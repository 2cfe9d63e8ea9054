"""Decodes the quantised tensors that stay with the caller, such as FP8 attention: code * scale.

As on the servers, the tensors' dtypes and shapes decide the format. A config supplies only the
size of a block of scales. Integers and 4-bit codes are left to the servers' own reader. FP8 is
decoded here, since it comes in tensors that no server takes: E5M2, and those that are no matrix.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _checkpoint

# A tensor in a file that has not been read yet: a slice object of safetensors.
Stored = Any

# What compressed-tensors adds to a weight's name if it packs several codes in a byte.
_PACKED_SUFFIX = "_packed"

INTEGER_DTYPES = {"I8", "I32", "U8"}
_FP8 = {"F8_E4M3", "F8_E5M2"}
_FLOAT_SCALES = {"F32", "BF16", "F16", "F64"}
_EXPONENT_SCALES = {"F8_E8M0", "U8"}
_USUAL_BLOCK = (128, 128)
_MICROSCALING_BLOCK = (1, 32)


class UnknownFormatError(ValueError):
    """A tensor that cannot be decoded faithfully. The message names it."""


@dataclass(frozen=True)
class Decoded:
    """A weight that is decoded when it is indexed. Subclasses have the interface of a Stored."""

    shape: list[int]
    sources: tuple[str, ...]  # The names of the tensors that it replaces.

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return "F32"


@dataclass(frozen=True)
class ReadAsOnServers(Decoded):
    matrix: _checkpoint.Matrix

    def __getitem__(self, index: Any) -> Tensor:
        values = np.empty(self.shape, np.float32)
        self.matrix.read(values)
        return torch.from_numpy(values)[index]


@dataclass(frozen=True)
class Dequantized(Decoded):
    codes: Stored
    scales: Stored
    block: list[int]  # Along each dimension, how many codes share a scale. The last may be short.

    def __getitem__(self, index: Any) -> Tensor:
        values: Tensor = self.codes[...].float()
        scales = self.scales[...]
        if self.scales.get_dtype() in _EXPONENT_SCALES:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float().reshape(_grid(self.shape, self.block))
        for dim, (size, side) in enumerate(zip(self.shape, self.block, strict=True)):
            if 1 < side < size:
                scales = scales.repeat_interleave(side, dim).narrow(dim, 0, size)
        return values.mul_(scales)[index]


def declared_blocks(config: object) -> Iterator[tuple[int, int]]:
    """The sizes of blocks of scales, anywhere in a quantiser's JSON config."""
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        match key, value:
            case "weight_block_size" | "block_structure", [int(rows), int(columns)]:
                yield rows, columns
            case "group_size", int(columns):
                yield 1, columns
            case "input_activations" | "output_activations" | "kv_cache_scheme", _:
                pass
            case _:
                yield from declared_blocks(value)


def merely_cast(tensors: Mapping[str, Stored]) -> set[str]:
    """The FP8 tensors, if none has scales: a model that was cast to FP8, whose codes are values."""
    names = {name for name, tensor in tensors.items() if tensor.get_dtype() in _FP8}
    return set() if any(_scale_name(name, tensors) for name in names) else names


def _scale_name(weight: str, tensors: Mapping[str, Stored]) -> str | None:
    names = [f"{weight}_scale_inv", f"{weight}_scale"]
    if weight.endswith(".weight"):
        names += [weight.removesuffix("weight") + name for name in ("scale", "qscale_weight")]
    return next(filter(tensors.__contains__, names), None)


def weight_name(name: str) -> str:
    """What a tensor of codes would be called if it were plain."""
    if name.endswith(".qweight"):
        return name.removesuffix("qweight") + "weight"
    return name.removesuffix(_PACKED_SUFFIX)


def read_as_on_servers(
    name: str, codes: Stored, shape: list[int], matrices: _checkpoint.Matrices
) -> Decoded:
    """The weight whose `codes` are the tensor `name`, for a parameter of that `shape`."""
    match codes.get_dtype(), codes.get_shape():
        case "U8", [rows, columns]:  # It may be one of several that transformers will join.
            shape = [rows, 2 * columns]
    if len(shape) != 2:
        raise UnknownFormatError(f"{name} holds {codes.get_dtype()} codes, but is no matrix")
    try:
        matrix = matrices.find(weight_name(name), *shape)
    except ValueError as error:
        raise UnknownFormatError(str(error)) from None
    return ReadAsOnServers(shape, tuple(matrix.tensor_names), matrix)


def dequantized(
    name: str, tensors: Mapping[str, Stored], blocks: Sequence[tuple[int, int]]
) -> Dequantized:
    """The weight whose codes are `tensors[name]`, given the config's `declared_blocks`."""
    codes, weight = tensors[name], weight_name(name)
    dtype, shape = codes.get_dtype(), codes.get_shape()
    if dtype not in _FP8:
        raise UnknownFormatError(f"{name} holds {dtype} codes, in no format that expertd reads")

    scale_name = _scale_name(weight, tensors)
    if scale_name is None:
        raise UnknownFormatError(f"{name} holds {dtype} codes, but {weight}_scale is missing")
    scales = tensors[scale_name]
    are_exponents = scales.get_dtype() in _EXPONENT_SCALES
    if not are_exponents and scales.get_dtype() not in _FLOAT_SCALES:
        raise UnknownFormatError(f"{name} has scales of the unexpected type {scales.get_dtype()}")

    usual = [_USUAL_BLOCK, _MICROSCALING_BLOCK] if are_exponents else [_USUAL_BLOCK]
    grid = scales.get_shape()
    fitting = _fitting_blocks(shape, grid, blocks) or _fitting_blocks(shape, grid, usual)
    if len(fitting) != 1:
        raise UnknownFormatError(
            f"{scale_name} has the shape {grid} for a weight of {shape}, and the "
            "config gives no single block size that explains it"
        )
    return Dequantized(shape, (name, scale_name), codes, scales, list(fitting.pop()))


def _grid(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-size // side) for size, side in zip(shape, block, strict=True)]


def _fitting_blocks(
    shape: list[int], grid: list[int], blocks: Sequence[tuple[int, int]]
) -> set[tuple[int, ...]]:
    """The distinct ways in which `blocks` divide a weight of `shape` into `grid` scales."""
    if len(shape) == 2 and len(grid) == 4 and grid[1] == grid[3] == 1:
        grid = grid[::2]  # ModelOpt keeps a dimension of 1 for each side of a block.
    if set(grid) <= {1}:
        return {tuple(shape)}
    if grid == shape[:1] or grid == shape[:1] + [1] * (len(shape) - 1):
        return {(1, *shape[1:])}
    if len(shape) != 2:
        return set()
    return {
        tuple(map(min, block, shape))
        for block in blocks
        if min(block) > 0 and _grid(shape, block) == grid
    }
