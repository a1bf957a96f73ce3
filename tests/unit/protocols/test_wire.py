import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from firecell_guest._wire import MAX_FRAME_BYTES, MAX_PARTS, Decoder, Frame, Kind, WireError, encode
from firecell_guest._wire.window import WINDOW_BYTES, SlidingWindow

frames = st.builds(
    Frame, st.sampled_from(Kind), st.lists(st.binary(max_size=40), max_size=6), st.integers(0, 2**64 - 1)
)


def drain(decoder):
    return list(iter(decoder.next_frame, None))


@given(st.lists(frames, max_size=8), st.integers(1, 60))
def test_frames_survive_being_cut_anywhere(sent, step):
    data, decoder, received = b"".join(map(encode, sent)), Decoder(), []
    for start in range(0, len(data), step):
        decoder.feed(data[start : start + step])
        received += drain(decoder)
    assert received == sent


@given(frames, st.data())
def test_a_damaged_frame_is_refused_or_read_exactly(frame, data):
    damaged = bytearray(encode(frame))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    decoder, read = Decoder(), b""
    decoder.feed(bytes(damaged))
    with contextlib.suppress(WireError):
        while one := decoder.next_frame():
            read += encode(one)
    assert damaged.startswith(read)


@pytest.mark.parametrize(
    ("kind", "parts", "size", "complaint"),
    [(6, 1, MAX_FRAME_BYTES, "limits"), (6, MAX_PARTS + 1, 10**5, "limits"), (0, 0, 0, "kind"), (6, 2, 7, "short")],
)
def test_a_bad_header_is_refused_before_its_body(kind, parts, size, complaint):
    decoder = Decoder()
    decoder.feed(struct.pack(">BQHI", kind, 1, parts, size))
    with pytest.raises(WireError, match=complaint):
        decoder.next_frame()


def test_a_peer_cannot_skip_repeat_or_acknowledge_the_unsent():
    window = SlidingWindow()
    window.accept(Frame(Kind.EVENT, [], 1))
    for number in (1, 3):
        with pytest.raises(WireError):
            window.accept(Frame(Kind.EVENT, [], number))
    with pytest.raises(WireError):
        window.acknowledge(1)


class End:
    def __init__(self):
        self.window, self.decoder = SlidingWindow(), Decoder()
        self.in_flight = bytearray()
        self.sent, self.delivered = [], []


class Relay(RuleBasedStateMachine):
    """Two windows over a stream that is slow and breaks at any byte."""

    def __init__(self):
        super().__init__()
        self.ends = [End(), End()]

    @rule(side=st.integers(0, 1), size=st.sampled_from([0, 10, 40_000, WINDOW_BYTES // 2]))
    def send(self, side, size):
        end = self.ends[side]
        if end.window.has_room:
            end.sent.append((len(end.sent), size))
            end.in_flight += end.window.record(Kind.MESSAGE, [b"%d" % end.sent[-1][0], bytes(size)])

    @rule(side=st.integers(0, 1), count=st.sampled_from([1, 14, 30, 50_000, 10**7]))
    def deliver(self, side, count):
        sender, receiver = self.ends[side], self.ends[1 - side]
        receiver.decoder.feed(bytes(sender.in_flight[:count]))
        del sender.in_flight[:count]
        for frame in drain(receiver.decoder):
            if frame.kind is Kind.ACK:
                receiver.window.acknowledge(frame.number)
            else:
                receiver.in_flight += receiver.window.accept(frame) or b""
                receiver.delivered.append((int(frame.parts[0]), len(frame.parts[1])))

    @rule()
    def reconnect(self):
        for end, peer in (self.ends, self.ends[::-1]):
            end.decoder = Decoder()
            end.in_flight = bytearray(b"".join(end.window.resume(peer.window.received)))

    @invariant()
    def nothing_is_doubled_or_reordered(self):
        for end, peer in (self.ends, self.ends[::-1]):
            assert peer.delivered == end.sent[: len(peer.delivered)]
            assert len(end.in_flight) < 2 * WINDOW_BYTES

    def teardown(self):
        for side in (0, 1, 0, 1):
            self.deliver(side, 10**7)
        for end, peer in (self.ends, self.ends[::-1]):
            assert peer.delivered == end.sent
            assert end.window.has_room


TestRelay = Relay.TestCase
