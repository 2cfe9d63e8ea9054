"""Makes `save_pretrained` write a stripped checkpoint, which cannot pass for a whole model."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import GENERATION_CONFIG_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from .. import _checkpoint
from .._checkpoint_files import CONFIG, INDEX_SUFFIX, WHOLE_WEIGHTS
from .._identity import Identity
from .blocks import has_remote_blocks
from .methods import override


def save_as_stripped(model: Any, identity: Identity) -> None:
    """Applies to `model`, and to the inner models that can be saved by themselves."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and has_remote_blocks(part):
            override(part, "save_pretrained", functools.partial(_save, identity))


def _save(
    identity: Identity,
    model: Any,
    save: Callable[..., None],
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    if model._hf_peft_config_loaded:  # transformers then saves only the adapter.
        save(save_directory, is_main_process, *args, **kwargs)
        return
    if kwargs.get("push_to_hub"):
        raise ValueError("push_to_hub: for a model with remote blocks, call model.push_to_hub")
    if kwargs.get("variant"):
        raise ValueError("variant: a stripped checkpoint has none")
    folder = Path(save_directory)
    for name in (WHOLE_WEIGHTS, WHOLE_WEIGHTS + INDEX_SUFFIX, WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
        if (folder / name).exists():
            raise FileExistsError(f"{folder} holds {name}; save a stripped checkpoint elsewhere")

    weights = folder / _checkpoint.STRIPPED_WEIGHTS
    setattr(model.config, _checkpoint.STRIPPED_KEY, identity.fingerprint)
    index = Path(f"{weights}{INDEX_SUFFIX}")
    writes_here = model.should_save_on_this_rank(is_main_process)
    if writes_here:
        index.unlink(missing_ok=True)
    save(weights.parent, is_main_process, *args, **kwargs)
    if not writes_here:
        return
    if index.exists():
        weights.unlink(missing_ok=True)  # An earlier save's, which would hide the new shards.
    (folder / _checkpoint.STRIPPED_MANIFEST).write_text(identity.manifest())
    for name in (GENERATION_CONFIG_NAME, CONFIG):
        if (weights.parent / name).exists():
            (weights.parent / name).replace(folder / name)
