"""A connection between the browser and a server that a test can cut or hold up."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self._port, self._sockets, self._is_cut = port, [], False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        # While one of these is clear, a PUT's body or its reply waits in the relay.
        self.bodies, self.replies = threading.Event(), threading.Event()
        self.bodies.set()
        self.replies.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.bodies.set()
        self.replies.set()
        for each in (self._listener, *self._sockets):
            _hang_up(each)
            each.close()

    @contextlib.contextmanager
    def cut(self):
        self._is_cut = True
        for each in list(self._sockets):
            _hang_up(each)
        yield
        self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                browser, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [browser, server]
                if self._is_cut:
                    _hang_up(browser)
                has_put = threading.Event()
                for way in ((browser, server, self.bodies), (server, browser, self.replies)):
                    threading.Thread(target=_copy, args=(*way, has_put), daemon=True).start()


def _copy(source, target, gate, has_put):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            if data.startswith(b"PUT "):
                has_put.set()
            if has_put.is_set():
                gate.wait()
            target.sendall(data)
    _hang_up(target)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
