"""Tensors that a server on this host can use in place."""

from typing import TypeVar, cast

from ._kinds import kind_of

T = TypeVar("T")


def shared_like(value: T) -> T:
    """A new tensor or array of zeros in host memory, with the shape and dtype of `value`.

    A call to a `unix:` target does not copy it, as hidden states or as the whole of `out`. Making
    one is slow, so keep it for many calls.
    """
    return cast("T", kind_of("value", value).shared_like(value))
