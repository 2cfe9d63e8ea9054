"""Downloads the files of a Hugging Face checkpoint that a server reads, and prints their folder."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download


def download(model: str, revision: str | None, folder: Path | None) -> str:
    """With no folder, the files go into the Hugging Face cache."""
    try:
        return snapshot_download(
            model,
            revision=revision,
            local_dir=folder,
            # The configs of a quantiser and of an adapter bear on the weights too.
            allow_patterns=["*config.json", "*.safetensors", "*.safetensors.index.json"],
            # Some repositories hold the weights a second time, in their publisher's own layout.
            ignore_patterns=["*/*", "consolidated*"],
        )
    except (OSError, ValueError) as error:
        sys.exit(f"cannot download {model} from the Hugging Face Hub: {error}")


def check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(
            f"cannot write to {folder}: {error.strerror}. User {os.getuid()} must be able to, and "
            "Kubernetes does not apply fsGroup to most ReadWriteMany volumes: see 'The volume' in "
            "docs/deploying.md"
        )


def fill_volume(model: str, revision: str, folder: Path) -> None:
    """Puts one commit in `folder`, and marks it complete."""
    if not re.fullmatch(r"[0-9a-f]{40}", revision):
        sys.exit(f"the revision must be a commit hash of 40 digits, not '{revision}'")
    check_writable(folder)

    # Claimed before the first byte, so that two checkpoints' files never mix.
    wanted = f"{model}@{revision}"
    claim = folder / ".checkpoint"
    has_files = any(folder.glob("*.safetensors")) or (folder / "config.json").exists()
    if has_files:
        held = claim.read_text() if claim.exists() else "another checkpoint"
        if held != wanted:
            sys.exit(f"{folder} holds {held}; {wanted} needs a volume of its own")
    else:
        claim.write_text(wanted)
    download(model, revision, folder)
    (folder / ".complete").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as Qwen/Qwen3-30B-A3B")
    parser.add_argument("revision", nargs="?", help="with a folder, a full commit hash")
    parser.add_argument("folder", nargs="?", type=Path, help="by default, the Hugging Face cache")
    flags = parser.parse_args()
    if flags.folder:
        fill_volume(flags.model, flags.revision, flags.folder)
    print(flags.folder or download(flags.model, flags.revision, None))


if __name__ == "__main__":
    main()
