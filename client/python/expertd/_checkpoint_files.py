"""Finds the files of a whole or a stripped checkpoint, and notices when they change."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import _checkpoint

CONFIG = "config.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"  # ModelOpt's.
WHOLE_WEIGHTS = "model.safetensors"
INDEX_SUFFIX = ".index.json"
WEIGHTS_KEY = "transformers_weights"  # In a config, a file to use in place of WHOLE_WEIGHTS.


class Stamp(NamedTuple):
    """The part of a file's status that changes when the file is written or replaced."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )


@dataclass(frozen=True)
class CheckpointFiles:
    folder: Path
    config: dict[str, Any]  # The contents of config.json.
    shards: list[Path]
    stripped_version: int  # 0 for a whole checkpoint.
    stamps: dict[Path, Stamp]  # Of every file that affects the weights, from before it was read.

    @classmethod
    def find(cls, folder: Path) -> "CheckpointFiles":
        stamps = {folder / CONFIG: Stamp.of(folder / CONFIG)}
        config = read_json(folder / CONFIG)
        candidates = weight_files(config)
        weights = next((name for name in candidates if (folder / name).exists()), None)
        if weights is None:
            raise OSError(f"{folder} holds none of {', '.join(candidates)}")
        for name in (weights, QUANTIZATION_CONFIG, _checkpoint.STRIPPED_MANIFEST):
            if (folder / name).exists():
                stamps[folder / name] = Stamp.of(folder / name)
        shards = [folder / name for name in shard_names(folder, weights)]
        stamps = {shard: Stamp.of(shard) for shard in shards} | stamps
        return cls(folder, config, shards, _stripped_version(folder, config, weights), stamps)

    def open_matrices(self) -> _checkpoint.Matrices:
        moved = self.stripped_version >= _checkpoint.STRIPPED_VERSION
        file = _checkpoint.STRIPPED_WEIGHTS if moved else ""
        return _checkpoint.open_matrices(str(self.folder), file)

    def check_unchanged(self) -> None:
        for path, stamp in self.stamps.items():
            if Stamp.of(path) != stamp:
                raise ValueError(f"{path} changed while the checkpoint was being read")


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return contents


def weight_files(config: dict[str, Any]) -> list[str]:
    """The files that may hold or list a checkpoint's weights, in order of precedence."""
    stripped = [_checkpoint.STRIPPED_WEIGHTS, _checkpoint.STRIPPED_WEIGHTS + INDEX_SUFFIX]
    if (chosen := config.get(WEIGHTS_KEY)) is not None:
        return [_inside_checkpoint(chosen, WEIGHTS_KEY), *stripped]
    return [WHOLE_WEIGHTS, WHOLE_WEIGHTS + INDEX_SUFFIX, *stripped]


def shard_names(folder: Path, weights: str) -> list[str]:
    """The safetensors files, relative to `folder`, that one of its `weight_files` stands for."""
    if not weights.endswith(INDEX_SUFFIX):
        return [weights]
    shards = read_json(folder / weights).get("weight_map")
    if not (shards and isinstance(shards, dict)):
        raise ValueError(f"{folder / weights} has no usable weight_map")
    names = sorted({_inside_checkpoint(name, folder / weights) for name in shards.values()})
    if weights.startswith(_checkpoint.STRIPPED_WEIGHTS):
        return [str(Path(weights).parent / name) for name in names]
    return names


def _inside_checkpoint(name: object, source: object) -> str:
    if not isinstance(name, str) or os.path.normpath(name).startswith(("/", "../")):
        raise ValueError(f"{source}: {name!r} is not a file inside the checkpoint")
    return name


def _stripped_version(folder: Path, config: dict[str, Any], weights: str) -> int:
    if weights.startswith(_checkpoint.STRIPPED_WEIGHTS):
        return _checkpoint.STRIPPED_VERSION
    if config.get(_checkpoint.STRIPPED_KEY) is None:
        return 0
    if (folder / _checkpoint.STRIPPED_MANIFEST).exists():
        raise ValueError(
            f"{folder} is marked as stripped, but holds {weights}; if that is a whole model, "
            f"remove {_checkpoint.STRIPPED_KEY} from {CONFIG}"
        )
    return 1
