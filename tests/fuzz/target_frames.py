"""Any bytes from a guest: they are read as frames exactly or refused, and no message in them spoils a cell."""

import contextlib
import json

import msgspec

from firecell._agent.messages import parse_message
from firecell._kernels.cell import Cell
from firecell_guest._wire import TABLE_MIME, Decoder, Frame, Kind, WireError, encode

_TABLE = {"columns": [{"name": "a", "type": "int64"}], "rows": [[1]], "total_rows": 1}
_CONTENTS = {
    "stream": {"name": "stdout", "text": "a\rb\x1b[1A\n"},
    "execute_input": {"execution_count": 1},
    "display_data": {"data": {"text/plain": "a", "image/png": "YQ==", TABLE_MIME: _TABLE}},
    "update_display_data": {"data": {"application/json": [{}]}, "transient": {"display_id": "d"}},
    "execute_reply": {"status": "error", "ename": "E", "traceback": ["t"], "payload": [{"source": "page"}]},
}


def _message(kind, content):
    parts = [json.dumps(part).encode() for part in ({"msg_type": kind}, {"msg_id": "c"}, {}, content)]
    return encode(Frame(Kind.MESSAGE, [b"iopub", *parts], 1))


SEEDS = [b"\x10" + _message(*one) + encode(Frame(Kind.ACK, number=1)) for one in _CONTENTS.items()]


def _read(data, piece_bytes):
    """Return the frames, and whether what follows them was refused."""
    decoder, frames = Decoder(), []
    with contextlib.suppress(WireError):
        for start in range(0, len(data), piece_bytes):
            decoder.feed(data[start : start + piece_bytes])
            while frame := decoder.next_frame():
                frames.append(frame)
        return frames, False
    return frames, True


def check(data):
    """Check one input. Its first byte is the size of the pieces."""
    piece_bytes, data = data[0] + 1 if data else 1, data[1:]
    frames, _ = outcome = _read(data, piece_bytes)
    assert outcome == _read(data, len(data) + 1)
    assert data.startswith(b"".join(map(encode, frames)))
    cell = Cell(lambda event, _: msgspec.json.encode(event), "c")
    for frame in frames:
        if message := parse_message(frame.parts):
            cell.take(message)
    json.loads(msgspec.json.encode([cell.output.text("stdout"), cell.output.results(), cell.failure()]))
