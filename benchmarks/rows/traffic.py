"""Cells, output and files through a sandbox that is already there."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

from rows.bench import PEER, SETTLE_S, Outcome, Row, timed
from rows.servers import Client, PlainTornado, bare_kernel, expect

LINES = 100_000
FILE_BYTES = 10**9
# What a gateway may gain during a transfer, and still count as flat.
FLAT_MIB = 32

_CELLS_IN_A_TURN = 25
_PIECE = os.urandom(10**6)


@contextlib.contextmanager
def _kernels(bench):
    """Make functions that run a cell, and return the text that it printed and showed."""

    def in_bare(run, code):
        contents = [message["content"] for message in run(code)]
        return "".join(one.get("text") or one.get("data", {}).get("text/plain", "") for one in contents)

    def in_sandbox(gateway, client, path, code):
        execution = gateway.run(client, path, code)
        return execution["stdout"] + "".join(result["text"] for result in execution["results"])

    with contextlib.ExitStack() as stack:
        kernels = {PEER: functools.partial(in_bare, stack.enter_context(bare_kernel(bench.folder)))}
        for backend, gateway in bench.gateways().items():
            path = gateway.create(client := stack.enter_context(Client(gateway)))
            stack.callback(gateway.fetch, "DELETE", path)
            kernels[backend] = functools.partial(in_sandbox, gateway, client, path)
        time.sleep(SETTLE_S)
        yield kernels


def _checked(code, answer, run):
    elapsed_ms, text = timed(run, code)
    expect(text == answer, text)
    return elapsed_ms


def _round_trip(bench):
    with _kernels(bench) as kernels:
        turns = bench.take_turns(lambda run: [_checked("1+1", "2", run) for _ in range(_CELLS_IN_A_TURN)], kernels, 12)
    return Outcome({name: [ms for turn in some for ms in turn] for name, some in turns.samples.items()})


def _lines(bench):
    code, answer = f"for n in range({LINES}): print(n)", "".join(f"{n}\n" for n in range(LINES))
    with _kernels(bench) as kernels:
        return bench.take_turns(functools.partial(_checked, code, answer), kernels, 7)


def _upload(client, path):
    client.send("PUT", path, [_PIECE] * (FILE_BYTES // len(_PIECE)), {"Content-Length": FILE_BYTES}).read()


def _download(client, path):
    response, piece, size = client.send("GET", path), bytearray(len(_PIECE)), 0
    while count := response.readinto(piece):
        size += count
    expect(size == FILE_BYTES and piece == _PIECE, f"a download of {size:,} bytes")


def _status_mib(server, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


@functools.cache
def _transfers(bench):
    """Sample an upload's time, a download's, and how far the server's memory rose."""

    def trial(server):
        with Client(server) as client:
            owner = "/file" if isinstance(server, PlainTornado) else server.create(client)
            path = owner if isinstance(server, PlainTornado) else f"{owner}/files/large.bin"
            time.sleep(SETTLE_S)
            # This resets the peak.
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
            before = _status_mib(server, "VmRSS")
            times = [timed(transfer, client, path)[0] for transfer in (_upload, _download)]
            rise = _status_mib(server, "VmHWM") - before
            client.fetch("DELETE", owner)
        return *times, rise

    with PlainTornado().running(bench.folder) as plain:
        return bench.take_turns(trial, {PEER: plain, **bench.gateways()}, 3, warm_up=False).samples


def _transfer(place, bench):
    trials = _transfers(bench)
    outcome = Outcome({name: [trial[place] for trial in some] for name, some in trials.items()})
    for backend in bench.backends:
        rise = max(trial[-1] for trial in trials[backend])
        remarks = outcome.notes if rise <= FLAT_MIB else outcome.faults
        remarks.append(f"On `{backend}`, the gateway's memory rose by at most {rise:.1f} MiB during the transfers.")
    return outcome


ROWS = [
    Row("round-trip", "Round trip of `1+1`", "bare ipykernel", 1, _round_trip),
    Row("lines", f"{LINES:,} printed lines", "bare ipykernel", 1 / 1.5, _lines),
    Row("upload", "Upload of 1 GB", "plain Tornado", 1 / 3, functools.partial(_transfer, 0)),
    Row("download", "Download of 1 GB", "plain Tornado", 1 / 3, functools.partial(_transfer, 1)),
]
