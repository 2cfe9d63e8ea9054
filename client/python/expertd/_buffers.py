"""Between callers' tensors and the host memory that the C++ client reads and writes."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import InvalidArgumentError
from ._native import DType, default_output_type, shared_bytes

if TYPE_CHECKING:
    from ._native import Buffer


class Kind(abc.ABC):
    """Handles the values of one array library. `name` is the argument to blame in an error."""

    def __init__(self, dtypes: Mapping[Any, DType]) -> None:
        self.dtypes = dtypes
        self.own_dtypes = {code: dtype for dtype, code in dtypes.items()}
        # The default output dtype, by the input's dtype and then by allow_partial. NumPy lacks
        # bfloat16, but would need it only for integer inputs, which the call refuses later.
        outputs = {DType.bfloat16: self.own_dtypes[DType.float32]} | self.own_dtypes
        self.usual_outputs = {
            dtype: [outputs[default_output_type(code, partial)] for partial in (False, True)]
            for dtype, code in dtypes.items()
        }

    def code_of(self, name: str, dtype: Any) -> DType:
        try:
            return self.dtypes[dtype]
        except KeyError:
            known = ", ".join(map(str, self.dtypes))
            raise InvalidArgumentError(f"{name}: expected one of {known}; got {dtype!r}") from None

    @abc.abstractmethod
    def read(self, name: str, value: Any, followed_by: Any = None) -> Buffer:
        """`value` in host memory. If `followed_by` is given, it is read next, and the copy of
        `value` may stay in flight until then."""

    @abc.abstractmethod
    def make(self, like: Any, dtype: Any, shape: Sequence[int] | None = None) -> Buffer:
        """Host memory for a result that goes to the device of `like`, by default in its shape."""

    @abc.abstractmethod
    def adopt(self, out: Any) -> Buffer:
        """Host memory for a result that will go to `out`: its own memory, if possible."""

    @abc.abstractmethod
    def deliver(self, result: Any, like: Any, out: Any = None) -> Any:
        """Moves `result`, from `make` or `adopt`, to the device of `like` or into `out`."""

    @abc.abstractmethod
    def shared_like(self, value: Any) -> Any:
        """Zeros in shared memory, with the shape and dtype of `value`."""

    def is_recorded(self, value: Any) -> bool:
        """Whether a call on `value` is being compiled or captured, and so must not block."""
        return False

    def gradient_sources(self, values: Iterable[Any], out: Any = None) -> Sequence[Any]:
        """Those of a call's inputs, and its `out`, that expect a gradient from its results."""
        return ()

    def refuse_backward(self, result: Any, sources: Sequence[Any]) -> None:
        """Makes a backward pass from `result` to any of its `gradient_sources` raise."""
        raise NotImplementedError


class Arrays(Kind):
    """NumPy arrays."""

    def __init__(self) -> None:
        codes = (DType.float16, DType.float32, DType.int32, DType.int64)
        super().__init__({np.dtype(code.name): code for code in codes})

    def read(self, name: str, value: Any, followed_by: Any = None) -> Buffer:
        value = np.asarray(value, order="C")
        return value, None, self.code_of(name, value.dtype), value.shape

    def make(self, like: Any, dtype: Any, shape: Sequence[int] | None = None) -> Buffer:
        try:
            dtype = np.dtype(dtype)
        except TypeError:
            raise InvalidArgumentError(f"output_dtype: {dtype!r} is not NumPy's") from None
        host = np.empty(shape or like.shape, dtype)
        return host, None, self.code_of("output_dtype", dtype), host.shape

    def adopt(self, out: Any) -> Buffer:
        if not (out.flags.c_contiguous and out.flags.writeable):
            raise InvalidArgumentError("out: expected a contiguous, writeable array")
        return self.read("out", out)

    def deliver(self, result: Any, like: Any, out: Any = None) -> Any:
        return result if out is None else out

    def shared_like(self, value: Any) -> Any:
        self.code_of("value", value.dtype)
        return shared_bytes(value.nbytes).view(value.dtype).reshape(value.shape)
