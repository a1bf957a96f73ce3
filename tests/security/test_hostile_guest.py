"""A guest whose agent was taken over costs its own sandbox at most. hostile_guest.py plays it, in a real gateway."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import support
from firecell import FirecellError
from support import Gateway, stdout_of
from support.programs import hostile_guest
from support.programs.hostile_guest import ESCAPES

# Several frames of the largest size, and a cell's capped output, with the copies that decoding makes.
ALLOWED_GROWTH_BYTES = 400 * 2**20


@pytest.fixture(scope="module")
def tapped(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "FIRECELL", [sys.executable, hostile_guest.__file__])
        gateway = Gateway(tmp_path_factory.mktemp("tapped"), f"--backend={backend}", "--pool=0")
    with gateway:
        yield gateway


@pytest.fixture(scope="module")
def neighbour(tapped):
    with tapped.sandbox() as box:
        box.run("kept = 'still here'")
        yield box


@pytest.mark.parametrize(
    ("conduct", "complaint"),
    [
        ("noise", "unknown frame kind"),
        ("huge_header", "past the limits"),
        ("wrong_number", "was due"),
        ("deep_event", "unreadable JSON"),
        ("orders", "out of place"),
        ("endless_deaths", "ended twice"),
    ],
)
def test_a_malformed_frame_ends_only_its_own_sandbox(tapped, neighbour, conduct, complaint):
    with tapped.sandbox() as box:
        run = box.run(f"# become {conduct}")
        assert run.status == "died"
        assert complaint in tapped.http.get(f"/v1/sandboxes/{box.id}").json()["detail"]
    assert stdout_of(neighbour, "print(kept)") == "still here"


@pytest.mark.parametrize("conduct", ["endless_empty", "endless_text", "endless_displays", "half_a_frame"])
def test_frames_without_end_stop_neither_a_neighbour_nor_a_delete_and_are_not_kept(tapped, neighbour, conduct):
    before = tapped.resident_bytes()
    with ThreadPoolExecutor() as pool, tapped.sandbox() as box:
        running = pool.submit(box.run, f"# become {conduct}")
        for _ in range(3):
            assert stdout_of(neighbour, "import time; time.sleep(0.3); print(kept)") == "still here"
            assert tapped.resident_bytes() - before < ALLOWED_GROWTH_BYTES
        assert not running.done()
        assert tapped.http.delete(f"/v1/sandboxes/{box.id}").status_code == 204
        run = running.result()
    assert (run.status, run.truncated) == ("died", conduct != "half_a_frame")


def test_nonsense_in_results_is_left_out_and_declared(tapped):
    with tapped.sandbox() as box:
        run = box.run("# become odd_results")
    assert (run.status, run.truncated, run.stdout, run.execution_count) == ("ok", True, "", None)
    assert {(len(result.mime), "left out" in result.text) for result in run.results} == {(0, True)}


def test_no_path_that_a_guest_names_leaves_its_folder(tapped, tmp_path):
    with tapped.sandbox() as box:
        run = box.run("# become escapes")
        assert ([change.path for change in run.files], run.truncated) == (["fine.csv"], True)
        for index in range(len(ESCAPES)):
            with pytest.raises(FirecellError, match="unsafe"):
                box.files.list(str(index), recursive=True)
        with pytest.raises(FirecellError):
            box.files.download("longer-than-it-said", tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []
