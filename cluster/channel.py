"""The ordered, lossless ZeroMQ link between a driver and one rank."""

import pickle
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.auth.thread import ThreadAuthenticator

WATCH_MS = 50  # How often a waiting receiver looks whether its peer is alive.
LARGE = 2**16  # Arrays from this many bytes travel as frames of their own, without a copy.


@dataclass(frozen=True)
class Endpoint:
    url: str
    password: str | None = None


def encode(message: Any) -> list[Any]:
    large: list[pickle.PickleBuffer] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < LARGE:
            return small
        large.append(buffer)
        return False

    return [pickle.dumps(message, protocol=5, buffer_callback=in_band), *large]


class Channel:
    """One end of a link. The rank listens and the driver connects, so a send never waits."""

    def __init__(self, context: zmq.Context) -> None:
        self._context = context
        self._authenticator: ThreadAuthenticator | None = None
        self._socket = context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.rcvtimeo = WATCH_MS

    def listen_locally(self, folder: str) -> Endpoint:
        """Only those who may enter `folder` can connect."""
        url = "ipc://" + tempfile.mktemp(dir=folder)
        self._socket.bind(url)
        return Endpoint(url)

    def listen_on(self, ip: str) -> Endpoint:
        """Messages are pickles, so a peer must give the password before one is read."""
        password = secrets.token_hex()
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_plain(passwords={"driver": password})
        self._socket.plain_server = True
        self._socket.ipv6 = ":" in ip
        self._socket.bind(f"tcp://[{ip}]:*" if ":" in ip else f"tcp://{ip}:*")
        return Endpoint(self._socket.getsockopt_string(zmq.LAST_ENDPOINT), password)

    def connect(self, endpoint: Endpoint) -> None:
        if endpoint.password:
            self._socket.ipv6 = "[" in endpoint.url
            self._socket.plain_username = b"driver"
            self._socket.plain_password = endpoint.password.encode()
        self._socket.connect(endpoint.url)

    def send(self, frames: list[Any]) -> None:
        """Send what `encode` made. Its large arrays must not be written to afterwards."""
        if len(frames) == 1:
            self._socket.send(frames[0])
        else:
            self._socket.send_multipart(frames, copy=False)

    def receive(self, watch: Callable[[], None]) -> Any:
        """Wait for a message, calling `watch`, which raises if none can come any more."""
        while True:
            try:
                frame = self._socket.recv(copy=False)
                break
            except zmq.Again:
                watch()
        head, large = frame.buffer, []
        while frame.more:
            frame = self._socket.recv(copy=False)
            large.append(frame.buffer)
        return pickle.loads(head, buffers=large)

    def close(self) -> None:
        self._socket.close()
        if self._authenticator:
            self._authenticator.stop()
