"""A TCP proxy on loopback, whose server can be changed and whose connections can fail."""

import contextlib
import socket
import threading
import time


class Connection:
    def __init__(self, caller, server):
        self.ends = (caller, server)
        self.silent = False  # Whether all that either side sends is lost.

    def cut(self):
        for end in self.ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Forwarder(contextlib.AbstractContextManager):
    """Each new connection goes to the server that `upstream` names then, and stays with it."""

    def __init__(self, upstream, bytes_per_second=None):
        """The speed is that of all connections and both directions together."""
        self.upstream = upstream
        self.connections = []  # Those open, oldest first.
        self._speed = bytes_per_second
        self._wire = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()

    def cut(self):
        for connection in self.connections.copy():
            connection.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[caller], daemon=True).start()

    def _serve(self, caller):
        host, port = self.upstream.split(":")
        with contextlib.suppress(OSError), caller, socket.create_connection((host, port)) as server:
            connection = Connection(caller, server)
            self.connections.append(connection)
            replies = threading.Thread(target=self._copy, args=[connection, server, caller])
            replies.daemon = True
            replies.start()
            self._copy(connection, caller, server)
            replies.join()
            self.connections.remove(connection)

    def _copy(self, connection, source, sink):
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self._speed:
                    with self._wire:
                        time.sleep(len(data) / self._speed)
                if not connection.silent:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            connection.cut()
