"""The connection from a task to the driver. Each end proves that it belongs to the job."""

import contextlib
import os
import pickle
import socket
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, Protocol

from horovod.runner import encryption


class Access(NamedTuple):
    address: tuple[str, int]
    key: bytes  # If the job is encrypted, these are its credentials.
    encrypted: bool


class Channel(Protocol):
    def send(self, obj: Any, /) -> None: ...
    def recv(self) -> Any: ...


class _TlsChannel:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def send(self, obj: Any, /) -> None:
        pickle.dump(obj, self._stream)
        self._stream.flush()

    def recv(self) -> Any:
        try:
            return pickle.load(self._stream)
        except pickle.UnpicklingError as error:
            raise EOFError("the connection ended within a message") from error


@contextlib.contextmanager
def _with_tls(plain: socket.socket, credentials: bytes, server: bool) -> Iterator[Channel]:
    context = encryption.tls_context(credentials, server)
    name = None if server else encryption.SERVER_NAME
    with (
        context.wrap_socket(plain, server_side=server, server_hostname=name) as secure,
        secure.makefile("rwb") as stream,
    ):
        yield _TlsChannel(stream)


@contextlib.contextmanager
def connect(access: Access) -> Iterator[Channel]:
    if access.encrypted:
        with _with_tls(socket.create_connection(access.address), access.key, False) as driver:
            yield driver
    else:
        with connection.Client(access.address, authkey=access.key) as plain:
            yield plain


@contextlib.contextmanager
def accept(request: socket.socket, access: Access) -> Iterator[Channel]:
    if access.encrypted:
        with _with_tls(request.dup(), access.key, True) as task:
            yield task
    else:
        with connection.Connection(os.dup(request.fileno())) as plain:
            connection.deliver_challenge(plain, access.key)
            connection.answer_challenge(plain, access.key)
            yield plain
