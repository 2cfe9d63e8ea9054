"""Overrides a method of one object, leaving its class alone."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any


def override(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `instance.name(...)` call `wrapper(instance, original, ...)`, with `original` bound."""
    # The reference is weak, or the weights would outlive `del model` until a garbage collection.
    original, reference = getattr(type(instance), name), weakref.ref(instance)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(reference(), functools.partial(original, reference()), *args, **kwargs)

    method.__doc__ = original.__doc__
    method.__signature__ = inspect.signature(getattr(instance, name))  # type: ignore[attr-defined]
    setattr(instance, name, method)
