"""Downloads one commit of a Hugging Face checkpoint into a folder, and marks it complete."""

import argparse
import re
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as Qwen/Qwen3-30B-A3B")
    parser.add_argument("revision", help="a full commit hash")
    parser.add_argument("folder", type=Path)
    flags = parser.parse_args()
    if not re.fullmatch(r"[0-9a-f]{40}", flags.revision):
        sys.exit(f"the revision must be a commit hash of 40 digits, not '{flags.revision}'")

    # Claimed before the first byte, so that two checkpoints' files never mix.
    wanted = f"{flags.model}@{flags.revision}"
    claim = flags.folder / ".checkpoint"
    has_files = any(flags.folder.glob("*.safetensors")) or (flags.folder / "config.json").exists()
    if has_files:
        held = claim.read_text() if claim.exists() else "another checkpoint"
        if held != wanted:
            sys.exit(f"{flags.folder} holds {held}; {wanted} needs a volume of its own")
    else:
        claim.write_text(wanted)

    snapshot_download(
        flags.model,
        revision=flags.revision,
        local_dir=flags.folder,
        # The configs of a quantiser and of an adapter bear on the weights too.
        allow_patterns=["*config.json", "*.safetensors", "*.safetensors.index.json"],
        # Some repositories hold the weights a second time, in their publisher's own layout.
        ignore_patterns=["*/*", "consolidated*"],
    )
    (flags.folder / ".complete").touch()


if __name__ == "__main__":
    main()
