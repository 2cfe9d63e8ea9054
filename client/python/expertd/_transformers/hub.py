"""Turns a model's name on the Hugging Face Hub, or its folder, into local files."""

import os
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file, cached_files, resolve_revision

from .. import _checkpoint
from .._checkpoint_files import CONFIG, QUANTIZATION_CONFIG, read_json, shard_names, weight_files

# The arguments of transformers' `from_pretrained` that say where files come from.
OPTIONS = {
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
}


def download(name: str, options: dict[str, Any]) -> Path:
    """The checkpoint's local folder."""
    if os.path.isdir(name):
        return Path(name, options.get("subfolder") or "")
    # All files must come from one commit, even if the branch moves meanwhile.
    keys = options.keys() & {"cache_dir", "local_files_only", "revision", "token"}
    options = options | {"revision": resolve_revision(name, **{key: options[key] for key in keys})}

    def fetch_if_present(file: str, **flags: bool) -> str | None:
        flags["_raise_exceptions_for_missing_entries"] = False
        return cached_file(name, file, **flags, **options)

    config = cached_file(name, CONFIG, **options)
    if config is None:
        raise OSError(f"{name} has no {CONFIG}")
    for file in (GENERATION_CONFIG_NAME, QUANTIZATION_CONFIG, _checkpoint.STRIPPED_MANIFEST):
        fetch_if_present(file, _raise_exceptions_for_connection_errors=False)
    folder = Path(config).parent
    for file in weight_files(read_json(folder / CONFIG)):
        if fetch_if_present(file):
            if (shards := shard_names(folder, file)) != [file]:
                cached_files(name, shards, **options)
            break
    return folder
