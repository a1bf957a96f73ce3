"""A test in this folder fails if it starts a process or a server."""

import socket
import subprocess

import pytest


def test_a_process_is_refused():
    with pytest.raises(pytest.fail.Exception, match="move this test: subprocess"):
        subprocess.run(["true"], check=True)


def test_a_server_is_refused():
    with socket.socket() as listener, pytest.raises(pytest.fail.Exception, match="move this test: socket"):
        listener.bind(("127.0.0.1", 0))
