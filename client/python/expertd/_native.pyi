import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

VERSION: str

class DType(enum.Enum):
    bfloat16 = 1
    float16 = 2
    float32 = 3
    int32 = 4
    int64 = 5
    float8_e4m3fn = 6

# Row-major memory: its owner, address, dtype and shape. With no address, the owner must have the
# buffer protocol. It is the host's, except for a CudaCaller.
Buffer: TypeAlias = tuple[Any, int | None, DType, Sequence[int]]
# layer, hidden_states, output, the other inputs by name, routed_only, allow_partial, routes used.
Request: TypeAlias = tuple[
    int, Buffer, Buffer, dict[str, Buffer], bool, bool, tuple[Buffer, Buffer] | None
]

def default_output_type(input: DType, partial_sum: bool, /) -> DType: ...
def shared_bytes(size: int, /) -> NDArray[np.uint8]: ...

class Call:
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def wait(self) -> tuple[float, float, float, int, int, int]: ...

class Client:
    def __init__(
        self,
        target: str,
        timeout_ms: int,
        connect_timeout_ms: int,
        fingerprint: str,
        tls_cert: str,
        tls_key: str,
        tls_ca: str,
        tls_server_name: str,
        digests: dict[int, str],
        /,
    ) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def forward(self, request: Request, /) -> None: ...
    def submit(self, request: Request, /) -> Call: ...

class CudaCaller:
    def __init__(self, client: Client, /, zeros: bool = False) -> None: ...
    def enqueue(self, request: Request, stream: int, /) -> None: ...
    def check(self) -> None: ...
