"""A file's rights, owner, link and metadata, and listings to a depth."""

import pytest

from firecell import FileNotFound, InvalidRequest


def test_details_and_metadata_are_given_and_survive_a_fork(any_box):
    files = any_box.files
    files.write("a/b/c.txt", "abc", metadata={"source": "a test"})
    files.make_folder("a/empty")
    any_box.run("!chmod 640 a/b/c.txt; ln -s b a/link; ln -s ../absent a/broken")
    assert [one.path for one in files.list(depth=2)] == ["a", "a/b", "a/broken", "a/empty", "a/link"]
    assert {one.details for one in files.list(recursive=True)} == {None}
    links = [
        (one.details.link_target, one.details.link_type) for one in files.list("a", details=True) if one.type == "link"
    ]
    assert links == [("/home/user/absent", None), ("/home/user/a/b", "folder")]
    with any_box.fork()[0] as child:
        info = child.files.stat("a/b/c.txt")
    assert (info.path, info.size, info.details.mode, info.details.owner) == ("a/b/c.txt", 3, 0o640, "user")
    assert info.details.metadata == {"source": "a test"}
    for metadata in ({"Upper": "a"}, {"a": "é"}, {"a": "b\r\nc: d"}, {"a": "b" * 5000}):
        with pytest.raises(InvalidRequest, match="metadata"):
            files.write("a/b/c.txt", "other", metadata=metadata)
    assert files.read("a/b/c.txt") == b"abc"
    files.write("a/b/c.txt", "new")
    assert (files.stat("a/b/c.txt").details.metadata, files.stat("").type) == ({}, "folder")
    with pytest.raises(FileNotFound):
        files.stat("absent")
    with pytest.raises(InvalidRequest, match="depth"):
        files.list(depth=0)
