"""The resume points that each release's `firecell eval --resume-failed` wrote."""

import msgspec

from firecell._eval.resuming import ResumePoints
from support.releases import assert_holds, each_release, read_json, unpack

pytestmark = each_release


def test_a_resume_point_is_read_whole(release, tmp_path):
    (stored,) = unpack(release / "eval.tar.xz", tmp_path).glob("out/.state/*/points/*.json")
    point = ResumePoints(stored.parent).get(stored.stem)
    assert [cell.result.status for cell in point.cells] == ["passed"]
    assert_holds(msgspec.to_builtins(point), read_json(stored), "the resume point")
