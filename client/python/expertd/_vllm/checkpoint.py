"""The part of a checkpoint that vLLM loads: all but the routed experts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from .. import _checkpoint
from .._checkpoint_files import CheckpointFiles, read_json


def find_files(config: Any) -> CheckpointFiles:
    """Those of a VllmConfig's model. It downloads them if that is a name on the hub."""
    folder = Path(config.model_config.model)
    if not folder.is_dir():
        from .._transformers import hub  # It needs a later transformers than vLLM does.

        options = {
            "cache_dir": config.load_config.download_dir,
            "revision": config.model_config.revision,
            "token": config.model_config.hf_token,
        }
        folder = hub.download(config.model_config.model, options)
    files = CheckpointFiles.find(folder)
    # vLLM would not notice, and would route with uninitialised memory.
    if not _has_routers(files):
        raise ValueError(
            f"{folder} is stripped of its routers, which vLLM runs itself; use the whole "
            "checkpoint, or strip that again with this release's `expertctl strip`"
        )
    return files


def _has_routers(files: CheckpointFiles) -> bool:
    if files.stripped_version < _checkpoint.STRIPPED_VERSION:
        return files.stripped_version == 0
    return bool(read_json(files.folder / _checkpoint.STRIPPED_MANIFEST).get("moe_tensors"))


def local_tensors(files: CheckpointFiles) -> Iterator[tuple[str, torch.Tensor]]:
    """By name. No byte of a routed expert is read."""
    routed = set() if files.stripped_version else _checkpoint.block_tensors(str(files.folder))[1]
    for shard in files.shards:
        file: Any = safetensors.safe_open(shard, "pt")
        with file:
            for name in file.keys():  # noqa: SIM118, since it is no dict.
                if name not in routed:
                    yield name, file.get_tensor(name)
