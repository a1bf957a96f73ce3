"""One request may ask for no more memory than the host has."""

import psutil
import pytest

from firecell import InvalidRequest
from firecell._accounting import capacity
from firecell._backends import cgroups
from support.hooks import write_config
from support.restart import Site

HOST_MB = min(psutil.virtual_memory().total, cgroups.own_memory_limit()) // 2**20
FILES_IN_MEMORY = pytest.param({"disk_mb": HOST_MB}, marks=pytest.mark.process_only)


@pytest.mark.parametrize("limits", [{"memory_mb": 1_000_000}, {"memory_mb": HOST_MB + 1}, FILES_IN_MEMORY])
def test_more_is_refused(where, new_box, limits):
    with pytest.raises(InvalidRequest, match=rf"the host has {HOST_MB:,}; .*limits\.max\.memory_mb"):
        new_box(**{"backend": None, **where}, limits=limits)


def test_a_small_host_gives_the_default_and_its_forks_and_counts_larger_forks_together(new_box, monkeypatch):
    monkeypatch.setattr(capacity, "total_mb", lambda: 512)
    with new_box() as box, new_box(limits={"memory_mb": 2048}):
        assert box.info().limits.memory_mb == 2048
        for child in box.fork(2):
            child.close()
    monkeypatch.setattr(capacity, "total_mb", lambda: 5000)
    with new_box(limits={"memory_mb": 2600}) as box, pytest.raises(InvalidRequest, match=r"2 forks .* take 5,200"):
        box.fork(2)


@pytest.mark.process_only
def test_an_operator_can_allow_more_and_what_was_stored_then_still_opens(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        site.start(f"--config={write_config(tmp_path, 'limits.max.memory_mb = 1_000_000')}")
        box = site.create(limits={"memory_mb": 1_000_000})
        site.run(box, "kept = 7")
        saved = site.ask("POST", f"sandboxes/{box}/checkpoints")["id"]
        site.ask("POST", f"sandboxes/{box}/pause")
        site.restart()
        site.ask("POST", "sandboxes", status=400, limits={"memory_mb": 1_000_000})
        for one in (box, site.create(checkpoint=saved), site.ask("POST", f"sandboxes/{box}/fork")[0]["id"]):
            assert site.value(one, "kept") == "7"
        for one in site.states():
            site.ask("DELETE", f"sandboxes/{one}")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max"}),
        ("0::/a/b", {"a/memory.max": "3000", "a/b/memory.max": "1000"}),
        ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "own")
    assert cgroups.own_memory_limit() == 1000
