STRIPPED_KEY: str
STRIPPED_VERSION: int
STRIPPED_MANIFEST: str
STRIPPED_WEIGHTS: str

def identify(folder: str, /) -> tuple[str, dict[int, str]]:
    """A whole checkpoint's fingerprint, and each layer's digest. It reads every MoE weight."""

def block_tensors(folder: str, /) -> tuple[set[str], set[str]]:
    """The names of a whole checkpoint's MoE tensors, and of the routed experts' alone."""

def hash_kept_tensors(folder: str, names: set[str], /) -> dict[str, str]:
    """The hashes of a stripped checkpoint's tensors, as its manifest has them in `moe_tensors`."""

def options(folder: str, /) -> list[str]:
    """What a whole or stripped checkpoint's config.json gives for `ModelInfo.options`."""
