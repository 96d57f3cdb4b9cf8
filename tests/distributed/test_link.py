import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing import AuthenticationError

import numpy as np
import pytest

from reptile.distributed.file_channel import IS_FILE_CHANNEL_SUPPORTED
from reptile.distributed.link import Link, Message, SharedMemory, connect_link, open_listener

requires_shared_memory = pytest.mark.skipif(not IS_FILE_CHANNEL_SUPPORTED, reason="requires /proc")


def accept_link(listener, secret):
    link = Link(listener.accept()[0])
    try:
        link.authenticate_peer(secret, is_server=True)
    except AuthenticationError:
        link.close()
        raise
    return link


@pytest.fixture
def links():
    listener, endpoint = open_listener("127.0.0.1")
    with listener, ThreadPoolExecutor() as threads:
        server = threads.submit(accept_link, listener, endpoint.secret)
        with closing(connect_link(endpoint)) as client, closing(server.result()):
            yield client, server.result()


def echo_value(links, value, memory=None):
    client, server = links
    request = Message.from_value(value)
    client.send_request(memory.store_message(request) if memory else request)
    server.send_reply(Message.from_value(server.receive_message().load_value()))
    return client.receive_message()


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=requires_shared_memory)])
def test_link_preserves_arrays_of_any_size_and_layout(links, is_shared):
    memory = SharedMemory() if is_shared else None
    for size in (0, 3, 2_000, 5):
        matrix = np.arange(2 * size, dtype=np.float32).reshape(size, 2)
        arrays = [np.ones(3, np.uint8), matrix, matrix.T, matrix[::2], np.empty(0)]
        np.testing.assert_equal(echo_value(links, arrays, memory).load_value(), arrays)


@requires_shared_memory
def test_link_keeps_shared_reply_while_a_view_of_it_exists(links):
    memory = SharedMemory()
    view = echo_value(links, np.ones(10), memory).load_value()[2:]
    echo_value(links, np.zeros(10), memory)
    assert (view == 1).all()


@requires_shared_memory
def test_link_reuses_memory_of_released_reply(links):
    memory = SharedMemory()
    echo_value(links, np.ones(10), memory)
    first_buffer = echo_value(links, np.ones(10), memory).buffers[0]
    address = np.asarray(first_buffer).ctypes.data
    del first_buffer
    assert np.asarray(echo_value(links, np.ones(10), memory).buffers[0]).ctypes.data == address


@requires_shared_memory
def test_shared_memory_rejects_handle_whose_descriptor_was_reused(tmp_path):
    memory = SharedMemory()
    with (tmp_path / "checkpoint").open("w+b") as file:
        os.dup2(file.fileno(), int(memory.handle.path.rpartition("/")[2]))
        with pytest.raises(FileNotFoundError, match="has been closed"):
            SharedMemory(memory.handle)


def test_link_raises_when_peer_closes(links):
    client, server = links
    server.close()
    with pytest.raises(ConnectionError):
        client.receive_message()


def test_link_rejects_incorrect_secret():
    listener, endpoint = open_listener("127.0.0.1")
    with listener, ThreadPoolExecutor() as threads:
        server = threads.submit(accept_link, listener, endpoint.secret)
        with pytest.raises(AuthenticationError):
            connect_link(endpoint._replace(secret=b"incorrect"))
        assert isinstance(server.exception(), AuthenticationError)


def test_link_rejects_oversized_frame_before_authentication():
    listener, endpoint = open_listener("127.0.0.1")
    with listener, socket.create_connection((endpoint.host, endpoint.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        link = Link(listener.accept()[0])
        with closing(link), pytest.raises(ConnectionError, match="max_length"):
            link.authenticate_peer(endpoint.secret, is_server=True)
