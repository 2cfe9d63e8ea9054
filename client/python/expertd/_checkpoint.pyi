import numpy as np
import numpy.typing as npt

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

class Matrix:
    tensor_names: set[str]
    def read(self, values: npt.NDArray[np.float32], /) -> None: ...

class Matrices:
    def find(self, name: str, outputs: int, inputs: int, /) -> Matrix:
        """The matrix, in any format that servers read, whose plain tensor would have that name."""

def open_matrices(folder: str, file: str, /) -> Matrices:
    """`file` holds the weights or their index. An empty one means transformers' choice."""
