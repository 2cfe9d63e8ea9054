"""The native objects behind one Client."""

import itertools
import threading
import weakref

from . import _native

_NUMBERS = itertools.count()
# A torch op can take a number, but no object.
CONNECTIONS: "weakref.WeakValueDictionary[int, Connection]" = weakref.WeakValueDictionary()


class Connection:
    def __init__(self, client: _native.Client) -> None:
        self.client = client
        self.number = next(_NUMBERS)
        CONNECTIONS[self.number] = self
        # For `Client.enqueue`, whose failures any thread may ask for.
        self.common_caller = _native.CudaCaller(client)
        # Those that `Client.check` asks: that one, and any with a call in a CUDA graph.
        self.checked_callers = {self.common_caller}
        self._local = threading.local()

    def thread_caller(self) -> _native.CudaCaller:
        """For calls that this thread will wait for, so that no other thread takes their errors."""
        if not hasattr(self._local, "caller"):
            self._local.caller = _native.CudaCaller(self.client)
        caller: _native.CudaCaller = self._local.caller
        return caller
