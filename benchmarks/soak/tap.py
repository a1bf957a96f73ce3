"""Cut a relay in the middle of a frame: break its stream, and stand in for the agent when the gateway redials."""

import contextlib
import ctypes
import os
import select
import socket
import stat

from firecell._backends.supervision.pidfds import open_process
from firecell_guest._wire.frames import Decoder, encode
from soak.testbed import dial, short_address

_SYS_PIDFD_GETFD = 438
_REDIAL_S = 10

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def tapped(gateway_pid, agent_socket, aside):
    """Yield the gateway's and the agent's ends of the relay. Raise OSError if there is none, or it does not return."""
    real, stand_in = aside / f"{agent_socket.name}.real", aside / agent_socket.name
    with socket.socket(socket.AF_UNIX) as listener, short_address(stand_in) as address:
        os.link(agent_socket, real)
        try:
            listener.bind(address)
            listener.listen()
            listener.settimeout(_REDIAL_S)
            stand_in.rename(agent_socket)
            _break_streams(gateway_pid, agent_socket.name)
            gateway, _ = listener.accept()
        finally:
            real.rename(agent_socket)
    with gateway, dial(agent_socket) as agent:
        yield gateway, agent


def carry_and_cut(gateway, agent, rng, is_wanted):
    """Pass whole frames both ways, and then a part of one. False if the stream ended first, or is no longer wanted."""
    # Any cell takes this many each mode, after the frame that opens the stream.
    source, whole_frames = rng.choice([(gateway, rng.randint(1, 3)), (agent, rng.randint(1, 6))])
    peers, decoders = {gateway: agent, agent: gateway}, {gateway: Decoder(), agent: Decoder()}
    while is_wanted():
        for end in select.select(list(peers), [], [], 0.05)[0]:
            if not (data := end.recv(2**18)):
                return False
            decoders[end].feed(data)
            while frame := decoders[end].next_frame():
                if end is source and (whole_frames := whole_frames - 1) < 0:
                    peers[end].sendall(encode(frame)[: rng.randrange(1, frame.size)])
                    return True
                peers[end].sendall(encode(frame))
    return False


def _break_streams(gateway_pid, socket_name):
    handle, broken = open_process(gateway_pid), 0
    try:
        for number in os.listdir(f"/proc/{gateway_pid}/fd"):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(f"/proc/{gateway_pid}/fd/{number}").st_mode):
                    broken += _break_if_to(socket_name, handle, int(number))
            if broken:
                return
    finally:
        os.close(handle)
    raise ConnectionError("the gateway has no stream to that socket")


def _break_if_to(socket_name, handle, number):
    if (copy := _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_GETFD, handle, number, 0)))) < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd")
    try:
        stream = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with stream:
        if is_match := str(stream.getpeername()).endswith(socket_name):
            stream.shutdown(socket.SHUT_RDWR)
        return is_match
