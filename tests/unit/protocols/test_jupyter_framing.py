"""The framings, the replay and the bounds on what waits for a client, with generated data and no sockets."""

import contextlib
import json

from hypothesis import given
from hypothesis import strategies as st
from jupyter_server.services.kernels.connection import base as jupyters

from firecell._errors import InvalidRequest
from firecell._jupyter.flow_control import BURST_S, TEXT_BYTES_PER_S, Backlog, Throttle
from firecell._messaging import framing
from firecell._messaging.envelopes import Envelope, host_message, read_from_kernel
from firecell_gateway._jupyter.sessions import ReplayWindow
from firecell_guest._wire import WireError
from support.jupyter import PARTS, pack

values = st.recursive(st.none() | st.integers(-9, 9) | st.text(max_size=8), lambda inner: st.lists(inner, max_size=3))
documents = st.dictionaries(st.text(max_size=8), values, max_size=3).map(pack)
channels = st.sampled_from(["shell", "control", "stdin", "iopub"])
envelopes = st.builds(
    Envelope, channels, *[documents] * 4, st.lists(st.binary(max_size=20), max_size=4), st.just(""), st.just("")
)


def stream(text, parent=b"{}", name="stdout"):
    return host_message("session", "iopub", "stream", parent, {"name": name, "text": text})


def status(number):
    return host_message("session", "iopub", "status", b"{}", {"number": number})


@given(envelopes)
def test_the_v1_framing_is_jupyters(envelope):
    theirs = jupyters.serialize_msg_to_ws_v1(envelope.parts[1:], envelope.channel)
    assert framing.encode_v1(envelope) == theirs
    assert framing.decode_v1(theirs) == envelope


@given(envelopes)
def test_the_legacy_framing_is_jupyters(envelope):
    fields = {"channel": envelope.channel, **{name: json.loads(getattr(envelope, name)) for name in PARTS}}
    assert json.loads(framing.encode_text(envelope)).items() >= fields.items()
    read = jupyters.deserialize_binary_message(framing.encode_binary(envelope))
    assert (read["content"], read["buffers"]) == (fields["content"], envelope.buffers)
    decoded = framing.decode_binary(jupyters.serialize_binary_message({**fields, "buffers": envelope.buffers}))
    assert (json.loads(decoded.content), decoded.buffers) == (fields["content"], envelope.buffers)
    assert framing.decode_text(framing.encode_text(envelope)) == envelope._replace(buffers=())


@given(envelopes, st.data())
def test_a_damaged_frame_is_refused_or_read_within_its_bounds(envelope, data):
    for encode, decode in [(framing.encode_v1, framing.decode_v1), (framing.encode_binary, framing.decode_binary)]:
        frame = encode(envelope)
        at = data.draw(st.integers(0, len(frame)))
        damaged = frame[:at] + data.draw(st.binary(max_size=3)) + frame[at + data.draw(st.integers(0, 400)) :]
        with contextlib.suppress(InvalidRequest):
            assert sum(map(len, decode(damaged).buffers)) < len(damaged)


@given(st.integers(1, 4), st.data())
def test_whatever_a_kernel_sends_is_dropped_or_makes_one_json_message(index, data):
    parent = b'{"msg_id": "cell", "firecell_ticket": "a.1"}'
    content = {"data": {"text/plain": "firecell \u00e9", "application/json": [1.5, None]}}
    parts = host_message("session", "iopub", "display_data", parent, content).parts
    at = data.draw(st.integers(0, len(parts[index])))
    pieces = st.sampled_from([b'"', b"}", b"\xff", b"\\", b"\n", b"NaN", b',"channel":"shell"', b"\\ud800", b"0"])
    parts[index] = parts[index][:at] + data.draw(pieces | st.binary(max_size=2)) + parts[index][at:]
    with contextlib.suppress(WireError):
        if read := read_from_kernel(parts, "session"):
            message = json.loads(framing.encode_text(read[0]).decode(), parse_constant=int)
            assert (message["channel"], {type(message[name]) for name in PARTS}) == ("iopub", {dict})


@given(st.lists(st.sampled_from(["add", "send", "send", "read", "read", "late pong", "reconnect"]), max_size=80))
def test_the_replay_gives_each_message_once_however_connections_break(steps):
    replay, added, in_flight, read = ReplayWindow(), [], [], []
    for step in [*steps, "reconnect", *["send", "read"] * len(steps)]:
        if step == "add":
            added.append(status(len(added)))
            replay.add(added[-1])
        elif step == "send" and (numbered := replay.next_to_send()):
            in_flight.append(numbered)
        elif step == "read" and in_flight:
            number, envelope = in_flight.pop(0)
            read.append(envelope)
            replay.confirm(number)
        elif step == "late pong":
            replay.confirm(len(read) // 2)
            replay.confirm(len(added) + 1)
        elif step == "reconnect":
            in_flight.clear()
            replay.rewind()
    assert read == added


@given(st.lists(st.integers(0, 3000) | st.sampled_from(["status", "take", "merge"]), max_size=60))
def test_a_backlog_keeps_order_and_its_bound_and_declares_every_cut(steps):
    backlog, taken = Backlog(max_output_bytes=8000, max_bytes=80_000), []
    for number, step in enumerate(steps):
        if step in ("take", "merge"):
            taken += [backlog.take() if step == "take" else backlog.take_merged()] if backlog else []
        else:
            assert backlog.add(status(number) if step == "status" else stream(f"{number}{' ' * step}\n"))
    while backlog:
        taken.append(backlog.take_merged())
    assert backlog.size == 0
    texts = [number for number, step in enumerate(steps) if isinstance(step, int)]
    statuses, is_cut = [], False
    for content in (json.loads(one.content) for one in taken):
        if "number" in content:
            statuses.append(content["number"])
        elif content["name"] == "stderr":
            is_cut = True
        else:
            for number in map(int, content["text"].split()):
                assert texts.index(number) == 0 or is_cut
                texts, is_cut = texts[texts.index(number) + 1 :], False
    assert is_cut or not texts
    assert statuses == [number for number, step in enumerate(steps) if step == "status"]


def test_a_backlog_refuses_what_cutting_cannot_make_room_for():
    backlog = Backlog(max_output_bytes=1000, max_bytes=10_000)
    assert not all(backlog.add(status(number)) for number in range(100))
    assert backlog.size <= 10_000


def test_no_kind_of_output_costs_an_absent_client_the_end_of_its_cell():
    backlog, cells = Backlog(max_output_bytes=4000, max_bytes=10_000), [b'{"msg_id":"a"}', b'{"msg_id":"b"}']
    for kind in ["stream", "clear_output", "comm_open", "comm_msg", "comm_close", "display_data"] * 50:
        for cell in cells:
            assert backlog.add(host_message("session", "iopub", kind, cell, {}))
    assert backlog.add(status(1))
    *_, first, second, last = iter(lambda: backlog.take() if backlog else None, None)
    assert (sorted([first.parent_header, second.parent_header]), last.type) == (cells, "status")
    assert b"output is cut here" in first.content


def test_each_cell_in_a_flood_gets_a_notice_that_nothing_clears():
    throttle, cells = Throttle(), [b'{"msg_id":"a"}', b'{"msg_id":"b"}']
    clear = host_message("session", "iopub", "clear_output", cells[0], {"wait": False})
    flood = [clear, stream("x" * TEXT_BYTES_PER_S, cells[0]), stream("quiet", cells[1])] * 10
    admitted = [one for sent in flood if (one := throttle.admit(sent, 0))]
    assert [one.parent_header for one in admitted[-2:] if b"output is cut here" in one.content] == cells


def test_a_flood_gets_one_notice_and_output_resumes_when_it_slows():
    throttle, piece = Throttle(), stream("x" * (TEXT_BYTES_PER_S // 10))
    admitted = [one for tick in range(1000) if (one := throttle.admit(piece, tick / 100))]
    assert admitted[:-1] == [piece] * (len(admitted) - 1)
    assert 10 * BURST_S - 1 <= len(admitted) - 1 < 12 * BURST_S
    assert b"output is cut here" in admitted[-1].content
    assert throttle.admit(status(1), 10).type == "status"
    assert throttle.admit(piece, 12) == piece
