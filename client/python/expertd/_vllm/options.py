"""Reads the client's options from --additional-config."""

import inspect
from typing import Any

from .._client import Client
from . import CONFIG_KEY

_DEFAULTS = {name: option.default for name, option in inspect.signature(Client).parameters.items()}


def client_options(given: object) -> dict[str, Any]:
    """The keyword arguments of `Client`."""
    if not isinstance(given, dict):
        raise ValueError(
            f'--additional-config: "{CONFIG_KEY}" must be an object such as '
            f'{{"target": "HOST:PORT"}}, not {given!r}'
        )
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise ValueError(
                f"--additional-config: expertd has no option {name!r}, only {', '.join(_DEFAULTS)}"
            )
        expected = _json_type(_DEFAULTS[name])
        if _json_type(value) != expected:
            raise ValueError(
                f"--additional-config: expertd's {name} must be {expected}, not {value!r}"
            )
    # A failed call ends the engine, so it is worth waiting for a server that is restarting.
    return {"connect_timeout": given.get("timeout", _DEFAULTS["timeout"])} | given


def _json_type(value: object) -> str:
    names = {bool: "true or false", int: "a number", float: "a number", str: "a string"}
    return "an object" if value is None or isinstance(value, dict) else names.get(type(value), "")
