"""Authenticated point-to-point connections that carry arrays with as few copies as possible."""

import ctypes
import mmap
import os
import pickle
import secrets
import socket
import struct
import weakref
from collections.abc import Sequence
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any, NamedTuple, Self

import numpy as np
from ray import cloudpickle

from reptile.system.arrays import AnyArray

HANDSHAKE_TIMEOUT_SECONDS = 5
_FRAME_LENGTH = struct.Struct("!Q")
_ALIGNMENT_BYTES = 64  # A cache line. TensorFlow copies an array that is less aligned.


class Endpoint(NamedTuple):
    """Where a process accepts links, and the secret that both ends must prove to know."""

    host: str
    port: int
    secret: bytes


class MemoryHandle(NamedTuple):
    """The /proc path of a SharedMemory's descriptor, and the (device, inode) of its file."""

    path: str
    file_id: tuple[int, int]


class Message(NamedTuple):
    """A pickled value whose arrays are out of band, so that neither pickling nor loading copies.

    Attributes:
        pickled: The value without the contents of its arrays.
        buffers: Those contents, as bytes.
        memory_handle: Identifies the SharedMemory that holds `buffers`, if one does.
    """

    pickled: bytes
    buffers: Sequence[memoryview]
    memory_handle: MemoryHandle | None = None

    @classmethod
    def from_value(cls, value: object) -> Self:
        """Pickle `value`, which may include closures, as in a Ray call."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)  # type: ignore[no-untyped-call]
        return cls(pickled, [buffer.raw() for buffer in buffers])

    def load_value(self) -> Any:
        """Return the value, whose arrays are read-only views of `buffers`."""
        return pickle.loads(self.pickled, buffers=[buffer.toreadonly() for buffer in self.buffers])


class SharedMemory:
    """An anonymous memory-mapped file that holds the buffers of one message at a time.

    It is reused, because faulting in new pages costs more than the copy. Only the current user
    can open it, and it is freed when its last process exits. It requires Linux.
    """

    def __init__(self, handle: MemoryHandle | None = None) -> None:
        """Create an empty file, or open the one of another process's `handle`.

        Raises:
            OSError: If that process has closed the file.
        """
        self._descriptor = os.open(handle.path, os.O_RDWR) if handle else _create_memory_file()
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        file_id = (status.st_dev, status.st_ino)
        # By the time that a straggler opens the path, its descriptor may belong to any other file.
        if handle and handle.file_id != file_id:
            raise FileNotFoundError(f"The shared memory at {handle.path} has been closed.")
        self.handle = handle or MemoryHandle(f"/proc/{os.getpid()}/fd/{self._descriptor}", file_id)
        self._mapping: mmap.mmap | None = None
        self._viewed_array: weakref.ref[AnyArray] | None = None

    @property
    def is_in_use(self) -> bool:
        """Whether any array still refers to the views that `map_buffers` last returned."""
        return self._viewed_array is not None and self._viewed_array() is not None

    def map_buffers(self, sizes: Sequence[int]) -> list[memoryview]:
        """Return aligned consecutive views of `sizes` bytes, growing the file if necessary."""
        offsets = [0]
        for size in sizes:
            padding = -size % _ALIGNMENT_BYTES
            offsets.append(offsets[-1] + size + padding)
        total_size = max(offsets[-1], mmap.PAGESIZE)
        if self._mapping is None or len(self._mapping) < total_size:
            if os.fstat(self._descriptor).st_size < total_size:
                os.ftruncate(self._descriptor, total_size)
            self._mapping = mmap.mmap(self._descriptor, total_size, trackfd=False)
        array = np.frombuffer(self._mapping, np.uint8)
        self._viewed_array = weakref.ref(array)
        view = array.data
        return [view[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]

    def store_message(self, message: Message) -> Message:
        """Copy the buffers of `message` here, and return a message that refers to the copy."""
        buffers = self.map_buffers([len(buffer) for buffer in message.buffers])
        for target, source in zip(buffers, message.buffers, strict=True):
            target[:] = source
        return Message(message.pickled, buffers, self.handle)


class Link:
    """A TCP connection on which one end sends requests, and the other a reply to each.

    The buffers of a request in SharedMemory bypass the socket, and so do those of its reply.
    Methods raise OSError if the peer has closed the connection, or after the timeout.
    """

    def __init__(self, connection: socket.socket) -> None:
        """Wrap `connection`, which is not authenticated yet."""
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._memories_by_handle: dict[MemoryHandle, SharedMemory] = {}
        self._reply_handle: MemoryHandle | None = None

    def authenticate_peer(self, secret: bytes, *, is_server: bool) -> None:
        """Exchange HMAC challenges. This must succeed before anything is unpickled.

        Raises:
            AuthenticationError: If the two ends have different secrets.
        """
        steps = [deliver_challenge, answer_challenge]
        for step in steps if is_server else reversed(steps):
            step(self, secret)  # type: ignore[arg-type]  # It uses send_bytes and recv_bytes.

    def set_timeout(self, timeout_seconds: float | None) -> None:
        """Limit each later socket operation to `timeout_seconds`. None removes the limit."""
        self._socket.settimeout(timeout_seconds)

    def send_request(self, request: Message) -> None:
        """Send `request`. If it is in SharedMemory, that must not change until the reply."""
        reply_handle = self._choose_reply_memory() if request.memory_handle else None
        self._send_message(request, reply_handle)

    def send_reply(self, reply: Message) -> None:
        """Send `reply` for the request that was received last."""
        if self._reply_handle:
            reply = self._open_memory(self._reply_handle).store_message(reply)
        self._send_message(reply, None)

    def receive_message(self) -> Message:
        """Return a request, which is valid until its reply is sent, or a reply, which stays so."""
        pickled, sizes, memory_handle, self._reply_handle = pickle.loads(self.recv_bytes())
        if memory_handle:
            return Message(pickled, self._open_memory(memory_handle).map_buffers(sizes))
        return Message(pickled, [self._receive_exactly(size) for size in sizes])

    def send_bytes(self, content: bytes) -> None:
        """Send `content` as one frame."""
        self._socket.sendall(_FRAME_LENGTH.pack(len(content)) + content)

    def recv_bytes(self, max_length: int | None = None) -> bytes:
        """Return the next frame, which may have at most `max_length` bytes."""
        [length] = _FRAME_LENGTH.unpack(self._receive_exactly(_FRAME_LENGTH.size))
        if max_length is not None and length > max_length:
            raise ConnectionError(f"A frame of {length} bytes exceeds max_length={max_length}.")
        return self._receive_exactly(length).tobytes()

    def close(self) -> None:
        """Close the connection. Replies that were received stay valid."""
        self._socket.close()
        self._memories_by_handle.clear()

    def _send_message(self, message: Message, reply_handle: MemoryHandle | None) -> None:
        sizes = [len(buffer) for buffer in message.buffers]
        header = (message.pickled, sizes, message.memory_handle, reply_handle)
        self.send_bytes(pickle.dumps(header))
        if not message.memory_handle:
            for buffer in filter(len, message.buffers):
                self._socket.sendall(buffer)

    def _receive_exactly(self, size: int) -> memoryview:
        buffer = np.empty(size, np.uint8).data  # Unlike a bytearray, it is not zero-filled.
        received_size = 0
        while received_size < size:
            chunk_size = self._socket.recv_into(buffer[received_size:], 0, socket.MSG_WAITALL)
            if chunk_size == 0:
                raise ConnectionError("The peer closed the connection.")
            received_size += chunk_size
        return buffer

    def _choose_reply_memory(self) -> MemoryHandle:
        """Return the handle of a SharedMemory that no earlier reply still refers to."""
        for handle, memory in self._memories_by_handle.items():
            if not memory.is_in_use:
                return handle
        memory = SharedMemory()
        self._memories_by_handle[memory.handle] = memory
        return memory.handle

    def _open_memory(self, handle: MemoryHandle) -> SharedMemory:
        if handle not in self._memories_by_handle:
            self._memories_by_handle[handle] = SharedMemory(handle)
        return self._memories_by_handle[handle]


def _create_memory_file() -> int:
    # Some builds of Python lack os.memfd_create, and a container's /dev/shm may be too small.
    close_on_exec = 1  # MFD_CLOEXEC
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"reptile", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def open_listener(host: str) -> tuple[socket.socket, Endpoint]:
    """Listen on a free port of `host` only, and return the socket and an endpoint for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    return listener, Endpoint(host, listener.getsockname()[1], secrets.token_bytes(32))


def connect_link(endpoint: Endpoint, timeout_seconds: float = HANDSHAKE_TIMEOUT_SECONDS) -> Link:
    """Connect to `endpoint` and authenticate, with `timeout_seconds` for each operation.

    Returns:
        The link, with no timeout.

    Raises:
        OSError: If `endpoint` is unreachable or does not answer.
        AuthenticationError: If the peer has another secret.
    """
    link = Link(socket.create_connection((endpoint.host, endpoint.port), timeout_seconds))
    try:
        link.authenticate_peer(endpoint.secret, is_server=False)
    except BaseException:
        link.close()
        raise
    link.set_timeout(None)
    return link
