"""A proxy on loopback that leads to one address, as a company's proxy or `ssh -D` would."""

import base64
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Proxy(socketserver.ThreadingTCPServer):
    """Speaks SOCKS5 and HTTP's CONNECT, for which it wants `credentials`. Whatever is asked for, it dials `target`."""

    daemon_threads = True

    def __init__(self, target: tuple[str, int], credentials: str) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = target
        self.authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.asked_for: set[str] = set()


class _Connection(socketserver.StreamRequestHandler):
    server: Proxy
    rbufsize = 0

    def handle(self) -> None:
        is_socks = self.connection.recv(1, socket.MSG_PEEK) == b"\x05"
        if not (self._socks() if is_socks else self._connect()):
            return
        with socket.create_connection(self.server.target) as upstream:
            threading.Thread(target=_copy, args=(upstream, self.connection), daemon=True).start()
            _copy(self.connection, upstream)

    def _read(self, count: int) -> bytes:
        data: bytes = self.connection.recv(count, socket.MSG_WAITALL)
        return data

    def _socks(self) -> bool:
        self._read(self._read(2)[1])
        self.wfile.write(b"\x05\x00")
        by_name = self._read(4)[3] == 3
        host = self._read(self._read(1)[0]).decode() if by_name else socket.inet_ntoa(self._read(4))
        self.server.asked_for.add(f"{host}:{struct.unpack('!H', self._read(2))[0]}")
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return True

    def _connect(self) -> bool:
        request, *lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        method, address, _ = request.split()
        if method != "CONNECT" or headers.get("proxy-authorization") != self.server.authorization:
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return False
        self.server.asked_for.add(address)
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return True


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


@contextmanager
def proxy_to(target: tuple[str, int], credentials: str) -> Iterator[Proxy]:
    with Proxy(target, credentials) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
