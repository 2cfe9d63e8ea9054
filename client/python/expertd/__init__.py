"""The client of expertd, which runs a model's Mixture-of-Experts layers for remote callers."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from . import _native
from ._client import Client, ForwardStats, PendingCall
from ._errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    StatusCode,
    UnavailableError,
)
from ._model_info import ModelInfo, ServerInfo
from ._shared import shared_like

__all__ = [
    "Client",
    "DeadlineExceededError",
    "Error",
    "ForwardStats",
    "InvalidArgumentError",
    "ModelInfo",
    "NotFoundError",
    "PendingCall",
    "ServerInfo",
    "StatusCode",
    "UnavailableError",
    "shared_like",
]
__version__ = _native.VERSION

# Stubs generated from the service's proto import as expertd.v1, from another folder on sys.path.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from .remote_model import from_pretrained as from_pretrained
else:

    def __getattr__(name: str) -> object:
        # It imports torch and transformers, which take seconds and may not be installed.
        if name == "from_pretrained":
            return importlib.import_module(".remote_model", __name__).from_pretrained
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
