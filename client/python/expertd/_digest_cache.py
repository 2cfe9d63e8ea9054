"""Remembers what was computed from all of a checkpoint's bytes, until one of its files changes.

An entry that is missing, damaged or cannot be written costs only the time to compute it again.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _native
from ._checkpoint_files import CheckpointFiles

_SECOND_NS = 10**9
# Two writes within one tick of the file system's clock get the same timestamp. Linux ticks every
# 10 ms at most. File systems that store whole seconds tick every 2 s at most.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0
# Reproducible images date every file to 1970 or 1980, which cannot tell two versions apart.
_EARLIEST_REAL_TIME_NS = 946_684_800 * _SECOND_NS  # The year 2000.


def cached(files: CheckpointFiles, compute: Callable[[], Any]) -> Any:
    """The result of `compute`, which reads `files` and returns JSON values."""
    key = _key_of(files)
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        checksum, _, text = (_folder() / key).read_text().partition("\n")
        if checksum == _hash(key + text):
            return json.loads(text)

    _settle(files)
    text = json.dumps(compute())
    files.check_unchanged()
    if all(stamp.changed_ns > _EARLIEST_REAL_TIME_NS for stamp in files.stamps.values()):
        with contextlib.suppress(OSError, RuntimeError):  # The latter if there is no home folder.
            _write_atomically(_folder() / key, f"{_hash(key + text)}\n{text}")
    return json.loads(text)


def _folder() -> Path:
    if folder := os.environ.get("EXPERTD_DIGEST_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "expertd/digests")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _key_of(files: CheckpointFiles) -> str:
    stamps = {os.path.abspath(path): stamp for path, stamp in files.stamps.items()}
    return _hash(json.dumps([_native.VERSION, files.config, stamps]))


def _settle(files: CheckpointFiles) -> None:
    """Makes sure that any later write changes a file's stamp."""
    # It can take minutes, and only a wait for a thread heeds Ctrl-C.
    flush = threading.Thread(target=_flush, args=[files], daemon=True)
    flush.start()
    flush.join()
    # Always, since a file server's clock cannot be compared with this host's.
    coarse = any(stamp.changed_ns % _SECOND_NS == 0 for stamp in files.stamps.values())
    time.sleep(_COARSE_TICK_SECONDS if coarse else _FINE_TICK_SECONDS)


def _flush(files: CheckpointFiles) -> None:
    """A write through a memory map updates the timestamps only if its page was clean."""
    for shard in files.shards:
        with contextlib.suppress(OSError), shard.open("rb") as file:
            os.fdatasync(file)


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text)
        draft.replace(path)
