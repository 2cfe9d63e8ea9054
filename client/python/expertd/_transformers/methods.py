"""Overrides a method of one object, leaving its class alone."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any


def override(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `instance.name(...)` call `wrapper(instance, original, ...)`, with `original` bound."""
    method = _Override(instance, getattr(type(instance), name), wrapper)
    vars(method)["__signature__"] = inspect.signature(getattr(instance, name))
    setattr(instance, name, method)


class _Override:
    """In a deep copy of its instance, it applies to the copy."""

    def __init__(
        self, instance: Any, original: Callable[..., Any], wrapper: Callable[..., Any]
    ) -> None:
        self.__doc__ = original.__doc__
        self._original = original
        self._wrapper = wrapper
        # It is weak, or the weights would outlive `del model` until a garbage collection.
        self._reference = weakref.ref(instance)
        # In `load().save_pretrained(folder)` the instance is gone by the call. This has its parts.
        self._stand_in = object.__new__(type(instance))
        vars(self._stand_in).update(vars(instance))

    def _owner(self) -> Any:
        living = self._reference()
        return self._stand_in if living is None else living

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        return self._wrapper(owner, functools.partial(self._original, owner), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Override":
        twin = memo[id(self)] = copy.copy(self)
        twin._reference = weakref.ref(copy.deepcopy(self._owner(), memo))
        twin._stand_in = copy.deepcopy(self._stand_in, memo)
        return twin
