"""The ordered, lossless link between a driver and one rank.

It is a plain socket, and on a GPU its reader spins for a moment before it sleeps. A step crosses it
twice in as little as a millisecond, and a messaging library's threads take that long to wake.
"""

import hmac
import pickle
import secrets
import select
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

WATCH_MS = 50  # How often a waiting end looks whether its peer is alive.
SPIN_S = 0.006
CONNECT_S = 30
PASSWORD_S = 5  # How long a new connection may take to give it.
LARGE = 2**16  # Arrays from this many bytes travel as parts of their own, without a copy.
HEADER = struct.Struct("<Q?")  # A part's size, and whether another follows.

Watch = Callable[[], None]  # Raises once the peer is known to be gone.


class LinkBroken(Exception):
    """The link was closed or reset. Its other end may well be alive."""


@dataclass(frozen=True)
class ChannelEndpoint:
    address: str | tuple[str, int]  # A socket file, or an IP address and a port.
    password: bytes


def encode(message: Any) -> list[Any]:
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < LARGE:
            return small
        large.append(buffer.raw())
        return False

    head = pickle.dumps(message, protocol=5, buffer_callback=in_band)
    pieces: list[Any] = [HEADER.pack(len(head), bool(large)) + head]
    for number, part in enumerate(large, 1):
        pieces += [HEADER.pack(len(part), number < len(large)), part]
    return pieces


class Listener:
    """A rank's end, until its driver has connected: in a private folder, or else on `ip`."""

    def __init__(self, folder: str | None, ip: str, name: str = "link") -> None:
        if folder:
            path = tempfile.mktemp(prefix=f"{name}-", dir=folder)
            self._socket = socket.create_server(path, family=socket.AF_UNIX)
        else:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            self._socket = socket.create_server((ip, 0), family=family)
        address = self._socket.getsockname()
        self.endpoint = ChannelEndpoint(address if folder else address[:2], secrets.token_bytes())

    def accept(self) -> socket.socket:
        """Messages are pickles, so a peer must give the password before one is read."""
        password = self.endpoint.password
        with self._socket:
            while True:
                peer, _ = self._socket.accept()
                peer.settimeout(PASSWORD_S)
                with suppress(OSError):
                    if hmac.compare_digest(peer.recv(len(password), socket.MSG_WAITALL), password):
                        return peer
                peer.close()


def connect(endpoint: ChannelEndpoint) -> socket.socket:
    if isinstance(endpoint.address, str):
        link = socket.socket(socket.AF_UNIX)
        link.connect(endpoint.address)
    else:
        link = socket.create_connection(endpoint.address, CONNECT_S)
    link.sendall(endpoint.password)
    return link


class Channel:
    """Without a `watch`, a wait sleeps until the peer acts or the link breaks."""

    def __init__(self, link: socket.socket, spin: bool) -> None:
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        link.setblocking(False)
        self._socket = link
        self._spin_s = SPIN_S if spin else 0

    def send(self, pieces: list[Any], watch: Watch | None = None) -> None:
        """Send what `encode` made."""
        for piece in pieces:
            self._move(self._socket.send, memoryview(piece), select.POLLOUT, watch)

    def receive(self, watch: Watch | None = None) -> Any:
        parts = []
        more = True
        while more:
            size, more = HEADER.unpack(self._read(HEADER.size, watch))
            parts.append(self._read(size, watch))
        return pickle.loads(parts[0], buffers=parts[1:])

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int, watch: Watch | None) -> bytearray:
        data = bytearray(size)
        self._move(self._socket.recv_into, memoryview(data), select.POLLIN, watch)
        return data

    def _move(
        self,
        transfer: Callable[[memoryview], int],
        data: memoryview,
        event: int,
        watch: Watch | None,
    ) -> None:
        sleep_from = time.monotonic() + self._spin_s
        while data:
            try:
                moved = transfer(data)
            except BlockingIOError:
                if time.monotonic() >= sleep_from:
                    poller = select.poll()
                    poller.register(self._socket, event)
                    if not poller.poll(WATCH_MS if watch else None) and watch:
                        watch()
                continue
            except OSError:
                moved = 0
            if not moved:
                raise LinkBroken
            data = data[moved:]
