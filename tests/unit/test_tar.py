"""The guest's pax headers, against `tarfile`, which wrote them in the first release and which users read them with."""

import io
import os
import random
import tarfile

from firecell_guest._carry import tar


def draw_member(draw):
    def name():
        pieces = ["a", "b c", "é", "😀", "=", "\n", os.fsdecode(b"\xff"), "d/e"][: draw.choice([2, 8])]
        return "".join(draw.choices(pieces, k=draw.choice([1, 5, *range(40, 104)])))

    kind = draw.choice([tar.FILE, tar.HARD_LINK, tar.SYMBOLIC_LINK, tar.FOLDER, tar.FIFO])
    records = draw.choice([{}, {"mtime": "-1.500000000"}, {"SCHILY.xattr.user.a": name() * draw.randrange(12)}])
    size = draw.choice([0, 513, 8**11 - 1, 8**11]) * (kind == tar.FILE)
    target = name() * (kind in (tar.HARD_LINK, tar.SYMBOLIC_LINK))
    return tar.Member(name(), kind, draw.randrange(0o10000), records, size, target)


def test_each_reads_what_the_other_writes():
    draw = random.Random(7)
    for member in (draw_member(draw) for _ in range(1000)):
        with tarfile.open(fileobj=io.BytesIO(tar.encode(member, 1000)), mode="r:", encoding="utf-8") as archive:
            info = archive.firstmember
        assert tar.Member(info.name, info.type, info.mode, member.records, info.size, info.linkname) == member
        assert (info.uid, info.gid) == (1000, 1000)
        assert info.pax_headers.items() >= member.records.items()

        info.pax_headers = member.records
        decoded = tar.decode(io.BytesIO(info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")).read)
        assert decoded._replace(records=member.records) == member
        assert decoded.records.items() >= member.records.items()
