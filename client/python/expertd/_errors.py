"""The exceptions of failed calls."""

import enum


class StatusCode(enum.IntEnum):
    """gRPC's status codes."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """A call failed, for the reason that `code` names."""

    code = StatusCode.UNKNOWN

    def __str__(self) -> str:
        return f"{self.code.name}: {super().__str__()}"


class InvalidArgumentError(Error, ValueError):
    """An option, or a tensor's shape, dtype or values, is wrong."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(Error, LookupError):
    """No server holds the layer."""

    code = StatusCode.NOT_FOUND


class DeadlineExceededError(Error, TimeoutError):
    """There was no answer within the client's timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class UnavailableError(Error, ConnectionError):
    """No server was ready within the client's connect_timeout."""

    code = StatusCode.UNAVAILABLE


_KINDS = (InvalidArgumentError, NotFoundError, DeadlineExceededError, UnavailableError)


def error_for(code: int, message: str) -> Error:
    """The exception for a status of the C++ client."""
    error = next((kind for kind in _KINDS if kind.code == code), Error)(message)
    error.code = StatusCode(code) if code <= max(StatusCode) else StatusCode.UNKNOWN
    return error
