"""Connect's frames and the bodies of uploads, however they are cut or spoilt."""

import asyncio
import gzip
import json
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest, RequestTooLarge
from firecell_gateway._e2b.connect import FrameReader, frame
from firecell_gateway._e2b.uploads import uploads_in

CUTS = st.lists(st.integers(0, 600))
CONTENTS = st.lists(st.binary(max_size=20) | st.sampled_from([b"\r\n", b"--", b"edge", bytes(70_000)]), max_size=6)


def cut(data, places):
    places = sorted(place % (len(data) + 1) for place in places)
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


def read_frames(chunks, max_bytes=1000):
    reader, messages = FrameReader(max_bytes), []
    try:
        for chunk in chunks:
            messages.extend(reader.feed(chunk))
        reader.end()
    except (InvalidRequest, RequestTooLarge) as refusal:
        return messages, str(refusal)
    return messages, None


@given(st.lists(st.dictionaries(st.text(max_size=5), st.text(max_size=9), max_size=3)), CUTS)
def test_messages_come_out_as_they_went_in(messages, places):
    body = b"".join(map(frame, messages))
    found, refusal = read_frames(cut(body, places))
    assert ([json.loads(one) for one in found], refusal) == (messages, None)
    if messages:
        assert read_frames(cut(body[:-1], places)) == (found[:-1], "the body ends inside a frame")


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 2, 5, 255]), max_size=40).map(bytes), CUTS)
def test_any_bytes_are_read_alike_however_they_are_cut(body, places):
    messages, refusal = read_frames([body], max_bytes=4)
    assert read_frames(cut(body, places), max_bytes=4) == (messages, refusal)
    rebuilt = b"".join(b"\0" + len(one).to_bytes(4) + one for one in messages)
    assert body.startswith(rebuilt)
    assert (refusal is None) == (rebuilt == body)


@pytest.mark.parametrize(("head", "error"), [(b"\0\xff\0\0\0", RequestTooLarge), (b"\1\0\0\0\2", InvalidRequest)])
def test_a_frame_is_refused_by_its_head(head, error):
    with pytest.raises(error):
        list(FrameReader().feed(head))


def files_in(chunks, headers):
    async def body():
        for chunk in chunks:
            yield chunk

    async def read():
        call = SimpleNamespace(body=body(), header=lambda name: headers.get(name, ""))
        return [(name, b"".join([piece async for piece in pieces])) async for name, pieces in uploads_in(call)]

    return asyncio.run(read())


@given(st.lists(CONTENTS.map(b"".join), min_size=1, max_size=3), st.booleans(), CUTS)
def test_a_form_gives_its_files_and_one_that_is_cut_short_gives_an_error(contents, is_compressed, places):
    files = [(f'a/é; "{number}"', content) for number, content in enumerate(contents)]
    headers = {"Content-Type": "multipart/form-data; boundary=edges"}
    body = httpx.Request("POST", "/", files=[("file", one) for one in files], headers=headers).read()
    if is_compressed:
        body, headers["Content-Encoding"] = gzip.compress(body[:50]) + gzip.compress(body[50:]), "gzip"
    assert files_in(cut(body, places), headers) == files
    with pytest.raises(InvalidRequest, match="cut short"):
        files_in(cut(body[:-4], places), headers)


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Content-Encoding": "gzip"}, "not valid gzip"),
        ({"Content-Encoding": "br"}, "plain"),
        ({"Content-Type": "multipart/form-data"}, "no boundary"),
        ({"Content-Type": "multipart/form-data; boundary=edge"}, "form"),
    ],
)
def test_a_spoilt_body_is_refused_with_the_cause(headers, cause):
    with pytest.raises(InvalidRequest, match=cause):
        files_in([b"--edge\r\nnot a header\r\n\r\n"], headers)
