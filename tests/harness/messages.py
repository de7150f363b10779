"""Sends and receives through libhvd's C ABI, on an abi.Session."""

import ctypes as c

import numpy as np

from harness import abi

ANY_RANK = -1

_Message = abi._fields(
    struct_size=c.c_size_t,
    tensor=c.POINTER(abi._Tensor),
    process_set=c.c_int,
    peer=c.c_int,
    tag=c.c_int64,
    name=c.c_char_p,
    stream=c.c_void_p,
    flags=c.c_uint32,
)


class Message:
    """`view` picks the part of the array that takes part. `fields` are hvd_message's."""

    def __init__(self, session, call, array, peer, view=None, name=None, **fields):
        self._session, self._device = session, session.device
        self._library, self.handle = session.library, c.c_void_p()
        self._array = np.asarray(array, order="C")
        self._address, self._memory = self._device.upload(self._array)
        seen = view(self._array) if view else self._array
        tensor = abi._Tensor(
            self._address + seen.ctypes.data - self._array.ctypes.data,
            abi._numbers(seen.shape),
            abi._numbers([stride // seen.itemsize for stride in seen.strides]),
            seen.ndim,
            abi.DTYPES.index(seen.dtype),
            self._device.ordinal,
        )
        message = _Message(
            struct_size=c.sizeof(_Message),
            tensor=c.pointer(tensor),
            peer=peer,
            name=name and name.encode(),
            stream=self._device.stream,
            **fields,
        )
        session.check(call(session.handle, c.byref(message), c.byref(self.handle)))

    def __del__(self):
        self._library.hvd_op_free(self.handle)

    def is_done(self, timeout_ms=0):
        return self._library.hvd_wait(self.handle, timeout_ms) != abi.PENDING

    def wait(self):
        """Returns the whole array, and sets `peer`."""
        status = self._library.hvd_wait(self.handle, -1)
        self._library.hvd_op_order_stream(self.handle, self._device.stream)
        self._session.check(status)
        self.peer = self._library.hvd_op_value(self.handle)
        result = np.empty_like(self._array)
        self._device.download(self._address, result)
        return result


def send(session, array, peer, **options):
    return Message(session, session.library.hvd_send, array, peer, **options)


def receive(session, array, peer, **options):
    return Message(session, session.library.hvd_receive, array, peer, **options)
