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
    # In `load().save_pretrained(folder)` the instance is gone before the call. This has its parts.
    stand_in = object.__new__(type(instance))
    vars(stand_in).update(vars(instance))

    def method(*args: Any, **kwargs: Any) -> Any:
        living = reference()
        owner = stand_in if living is None else living
        return wrapper(owner, functools.partial(original, owner), *args, **kwargs)

    method.__doc__ = original.__doc__
    method.__signature__ = inspect.signature(getattr(instance, name))  # type: ignore[attr-defined]
    setattr(instance, name, method)
