"""The agent's log of a command's output, and what the host makes of what an agent says."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import DroppedEvent, OutputEvent, SandboxFailed
from firecell._agent.client import AgentClient
from firecell._audit.masking import MASK, Masker
from firecell._models.commands import WatchQuery
from firecell._sandbox.commands.channel import CommandChannel
from firecell._sandbox.commands.decoding import OutputDecoder
from firecell._sandbox.commands.output import ExitUnknown, OutputChunk, OutputGap, read_output
from firecell._sandbox.commands.service import CommandService
from firecell._sandbox.commands.watch import watch_folder
from firecell._sandbox.locks import Locks
from firecell._sandbox.state import State, StateMachine
from firecell_guest._agent.commands.log import FULL_CREDIT_S, CommandLog
from firecell_guest._wire import Frame, FrameStream, Kind, encode

SECRET = b"hunter2"
WRITES = st.tuples(st.sampled_from([b"1", b"2"]), st.binary(min_size=1, max_size=300))


@given(st.lists(WRITES | st.sampled_from(["read", "wait"]), max_size=60))
def test_a_log_is_bounded_and_drops_only_for_a_reader_without_credit(steps):
    log, written, has_run_out = CommandLog(kept_bytes=1000), [], False
    place = log.join(0)
    for step in steps:
        if step == "read":
            start, parts = log.batch(place.offset)
            got = [(part[:1], byte) for part in parts for byte in part[1:]]
            assert got == written[start:]
            assert start == place.offset or has_run_out
            log.advance(place, start + len(got), len(got))
        elif step == "wait":
            log.charge(FULL_CREDIT_S + 1)
            has_run_out |= place.credit_s <= 0
            assert not log.is_full
        elif not log.is_full:
            log.add(*step)
            written += [(step[0], byte) for byte in step[1]]
        assert log.cost < 1500


def test_a_log_waits_for_a_reader_whose_stream_broke_but_not_for_ever():
    for is_back_in_time in (True, False):
        log = CommandLog(kept_bytes=1)
        log.leave(log.join(0), may_return=True)
        log.add(b"1", b"kept")
        log.charge(FULL_CREDIT_S / 2 if is_back_in_time else FULL_CREDIT_S)
        log.join(0)
        assert (log.batch(0), len(log.cursors)) == ((0, [b"1kept"]) if is_back_in_time else (4, []), 1)


def transcribed(transcript, items):
    return [*(event for item in items for event in transcript.add(item)), *transcript.flush()]


def pieces(chunks, offset=0):
    return [OutputChunk("stdout", chunk, offset := offset + len(chunk)) for chunk in chunks if chunk]


@st.composite
def cut_output(draw):
    data = b"".join(draw(st.lists(st.sampled_from([SECRET, b"\n", b"hun", "é€".encode(), b"\xff", b" "]), max_size=12)))
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=5)))
    return data, [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@given(cut_output(), st.booleans())
def test_events_add_up_to_the_output_however_it_is_cut(output, is_masked):
    (data, chunks), masker = output, Masker([SECRET.decode()]) if is_masked else None
    events = transcribed(OutputDecoder(0, masker, is_terminal=False), pieces(chunks))
    whole = masker.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape") if masker else data
    assert b"".join(event.data for event in events) == whole
    assert "".join(event.text for event in events) == whole.decode(errors="replace")
    for count, event in enumerate(events[:-2] if masker else (), 1):
        rest = transcribed(OutputDecoder(event.offset, masker, is_terminal=False), pieces([data]))
        assert event.offset == len(data) or b"".join(one.data for one in [*events[:count], *rest]) == whole


def test_no_part_of_a_secret_shows_on_either_side_of_a_gap():
    items = [*pieces([b"safe\nhunt"]), OutputGap(1, 10), *pieces([b"r2", b" more\nsafe\n"], 10)]
    events = transcribed(OutputDecoder(0, Masker([SECRET.decode()]), is_terminal=False), items)
    assert "".join(event.text if isinstance(event, OutputEvent) else "|" for event in events) == (
        f"safe\n{MASK}|{MASK}\nsafe\n"
    )
    assert DroppedEvent(size=1, offset=10) in events


def reply(value):
    return Frame(Kind.REPLY, [json.dumps({"value": value}).encode()])


def channel_to(answers):
    """To an agent that has only the services in `answers`, and sends these frames for each."""
    tasks = []

    async def serve(connection):
        with contextlib.closing(stream := FrameStream(*await asyncio.open_connection(sock=connection))):
            if frames := answers.get(json.loads((await stream.read()).parts[0])["service"]):
                stream.write_encoded(b"".join(map(encode, frames)))
                with contextlib.suppress(ConnectionError):
                    while await stream.read():
                        pass

    async def dial():
        ours, theirs = socket.socketpair()
        tasks.append(asyncio.create_task(serve(theirs)))
        return ours

    instance = SimpleNamespace(agent=AgentClient(SimpleNamespace(dial=dial)))
    lifecycle = SimpleNamespace(instance=instance, locks=Locks(None), state=StateMachine(State.RUNNING))
    lifecycle.awake = lambda *_: contextlib.nullcontext(instance)
    return CommandChannel(lifecycle)


@pytest.mark.parametrize(
    "frame",
    [
        Frame(Kind.DATA, [], 5),
        Frame(Kind.DATA, [b"1"], 5),
        Frame(Kind.DATA, [b"3x"], 5),
        Frame(Kind.DATA, [b"1x"], 4),
        Frame(Kind.DATA, [b"1x"], 2**63),
        Frame(Kind.CALL, [b"{}"]),
        reply({"exit_code": -(2**62), "has_timed_out": False, "wall_ms": 1, "cpu_ms": 1, "size": 5}),
        reply(None),
    ],
)
def test_nonsense_from_an_agent_ends_the_reading(frame):
    async def listen():
        return [item async for item in read_output(channel_to({"follow_command": [reply(None), frame]}), "cm", 5)]

    (ending,) = asyncio.run(listen())
    assert isinstance(ending, ExitUnknown)
    assert "WireError" in ending.message


def test_a_watch_passes_on_no_path_that_leaves_its_folder():
    async def listen():
        batch = [["create", path, False] for path in ("../up", "/etc/passwd", "a/../..", "fine")]
        async with watch_folder(channel_to({"watch": [reply(None), reply(batch), reply([])]}), WatchQuery()) as events:
            return [(event.type, event.path) async for event in events]

    assert asyncio.run(listen()) == [*[("overflow", "")] * 3, ("create", "fine")]


@pytest.mark.parametrize("excess", [{"command": [""] * 5000}, {"command": "x" * 200_000}, {"tag": "x" * 201}])
def test_an_agent_cannot_describe_more_than_a_request_holds(excess):
    def ask(described):
        channel = channel_to({"get_command": [reply(described)]})
        setting = mock.Mock(channel=channel, masker_for=lambda _: None)
        return asyncio.run(CommandService(setting, None, None).get("cm"))

    honest = {
        "id": "cm" + "0" * 20,
        "pid": 2,
        "command": "ls",
        "is_running": True,
        "started_at": "2026-01-01T00:00:00Z",
    }
    assert ask(honest).command == "ls"
    with pytest.raises(SandboxFailed, match="description"):
        ask(honest | excess)
