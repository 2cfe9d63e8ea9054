"""The native objects behind one Client."""

import itertools
import threading
import weakref

from . import _native
from ._errors import Error

_NUMBERS = itertools.count()
# A torch op can take a number, but no object.
CONNECTIONS: "weakref.WeakValueDictionary[int, Connection]" = weakref.WeakValueDictionary()


class ThreadCaller:
    """For the calls that one thread waits for. It learns of a failure that another took."""

    def __init__(self, client: _native.Client) -> None:
        self.native = _native.CudaCaller(client)
        self._owner = threading.get_ident()
        self._lock = threading.Lock()
        self._taken_by_another: Error | None = None

    def check(self) -> None:
        is_owner = threading.get_ident() == self._owner
        with self._lock:
            try:
                self.native.check()
            except Error as error:
                self._taken_by_another = None if is_owner else error
                raise
            if is_owner and (taken := self._taken_by_another):
                self._taken_by_another = None
                raise taken


class Connection:
    def __init__(self, client: _native.Client) -> None:
        self.client = client
        self.number = next(_NUMBERS)
        CONNECTIONS[self.number] = self
        # For `Client.enqueue`, whose failures any thread may ask for.
        self.common_caller = _native.CudaCaller(client)
        # Those with a call in a CUDA graph, which any thread may replay and check.
        self.captured_callers: set[ThreadCaller] = set()
        self._local = threading.local()

    def give_zeros_on_failure(self) -> None:
        """In place of NaN, for later calls of `Client.enqueue`."""
        self.common_caller = _native.CudaCaller(self.client, zeros=True)

    def thread_caller(self) -> ThreadCaller:
        if not hasattr(self._local, "caller"):
            self._local.caller = ThreadCaller(self.client)
        caller: ThreadCaller = self._local.caller
        return caller

    def check(self) -> None:
        self.common_caller.check()
        for caller in tuple(self.captured_callers):
            caller.check()
