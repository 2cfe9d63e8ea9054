"""A TCP proxy on loopback, whose server can be changed."""

import contextlib
import socket
import threading


class Forwarder(contextlib.AbstractContextManager):
    """Each new connection goes to the server that `upstream` names then, and stays with it."""

    def __init__(self, upstream):
        self.upstream = upstream
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._close(self._sockets)

    def cut(self):
        """Ends the connections that it has."""
        self._close(self._sockets[1:])

    @staticmethod
    def _close(sockets):
        for each in sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                host, port = self.upstream.split(":")
                server = socket.create_connection((host, int(port)))
                self._sockets += [caller, server]
                for ends in ((caller, server), (server, caller)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
