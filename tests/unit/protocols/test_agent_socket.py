"""The agent's end of vsock, on a socket that shows where each packet ends."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell_guest._vm.agent_socket import _SmallPackets

DATA = random.Random(0).randbytes(1_200_000)


@pytest.mark.parametrize("call", ["send", "sendmsg", "sendall", "sendfile"])
def test_no_call_sends_a_packet_that_early_firecrackers_corrupt(call, tmp_path):
    (tmp_path / "file").write_bytes(b"before" + DATA + b"after")
    host, guest = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with host, ThreadPoolExecutor() as threads, (tmp_path / "file").open("rb") as file:
        packets = threads.submit(list, iter(lambda: host.recv(2**20), b""))
        arguments = {"sendmsg": [[DATA]], "sendfile": [file, 6, len(DATA)]}.get(call, [DATA])
        # A snapshot's stream is such a duplicate.
        with _SmallPackets(fileno=guest.detach()) as original, original.dup() as connection:
            assert getattr(connection, call)(*arguments) == (None if call == "sendall" else len(DATA))
        assert (b"".join(packets.result()) == DATA, max(map(len, packets.result())) < 2**15) == (True, True)
