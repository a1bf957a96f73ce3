"""The images, kernelspecs and results of evaluations that each release wrote."""

import hashlib
import json
import shutil
import sys

import pytest

from support import firecell
from support.eval import Evaluation, on, results_in, save
from support.kernel import running, sandbox_ids, scratch_variables
from support.releases import assert_holds, each_release, read_json, unpack

pytestmark = each_release


def test_images_are_listed_as_the_release_listed_them(release, tmp_path):
    unpack(release / "images.tar.xz", tmp_path / "data")
    listed = json.loads(firecell("image", "list", "--json", "--data-dir=data", cwd=tmp_path).stdout)
    # The state is that of the recipes: the shipped one may have changed since, and the other is not here.
    assert_holds(listed, read_json(release / "images.json"), "the list", ignore={"state", "detail"})
    assert listed["images"][0]["state"] in ("current", "outdated")


@pytest.mark.process_only
@pytest.mark.parametrize("name", ["embedded", "remote"])
def test_a_kernelspec_starts_a_kernel_with_its_settings(release, name, gateway, tmp_path, monkeypatch):
    def token_file(spec_folder):
        return tmp_path / "config/firecell/kernel-tokens" / hashlib.sha256(spec_folder.encode()).hexdigest()[:32]

    unpack(release / "kernelspecs.tar.xz", tmp_path)
    for variable, value in {**scratch_variables(tmp_path), "JUPYTER_DATA_DIR": tmp_path / "share/jupyter"}.items():
        monkeypatch.setenv(variable, str(value))
    # Only the places differ from the release's: its Python, the kernelspec's folder and the gateway.
    folder = tmp_path / "share/jupyter/kernels" / name
    spec, settings = read_json(folder / "kernel.json"), read_json(folder / "firecell.json")
    old_folder = spec["argv"][-2]
    spec["argv"][0], spec["argv"][-2] = sys.executable, str(folder)
    (folder / "kernel.json").write_text(json.dumps(spec))
    if name == "remote":
        (folder / "firecell.json").write_text(json.dumps(settings | {"url": gateway.url}))
        token_file(old_folder).rename(token_file(str(folder)))

    (notebooks := tmp_path / "notebooks").mkdir()
    (notebooks / "offered.csv").write_text("offered")
    others = sandbox_ids(gateway)
    with running(name, notebooks) as (_, client):
        assert client.stdout_of("%upload offered.csv\nprint(open('offered.csv').read())").endswith("offered")
        made = [gateway.http.get(f"/v1/sandboxes/{one}").json() for one in sandbox_ids(gateway) - others]
        assert [one["limits"]["memory_mb"] for one in made] == ([768] if name == "remote" else [])


@pytest.mark.process_only
def test_an_executed_notebook_is_still_a_baseline(release, gateway, tmp_path):
    unpack(release / "eval.tar.xz", tmp_path)
    executed = tmp_path / "out" / results_in(tmp_path / "out")["passes.ipynb"]["executed"]
    shutil.copy(executed, tmp_path / "same.ipynb")
    changed = read_json(executed)
    changed["cells"][0]["source"] = "".join(changed["cells"][0]["source"]).replace("2.5", "3.5")
    (tmp_path / "changed.ipynb").write_text(json.dumps(changed))
    run = Evaluation(tmp_path, "same.ipynb", "changed.ipynb", "--compare", env=on(gateway), out="again")
    assert (run.outcome("same.ipynb"), run.results["same.ipynb"]["not_compared"]) == (("passed", None, None), [])
    assert (run.outcome("changed.ipynb"), run.results["changed.ipynb"]["cells"]) == (
        ("failed", "difference", 1),
        {"failed": 3},
    )


def test_an_evaluation_goes_on_in_the_folder_of_the_release(release, tmp_path):
    out = unpack(release / "eval.tar.xz", tmp_path) / "out"
    before = results_in(out)["passes.ipynb"]
    assert len(list(out.glob(".state/**/variables.bin"))) == 1
    save(tmp_path / "passes.ipynb", "1 / 0")
    save(tmp_path / "fails.ipynb", "kept = 1", "assert kept")
    run = Evaluation(tmp_path, "passes.ipynb", "fails.ipynb", "--backend=process", "--resume-failed", env={})
    assert (run.results["passes.ipynb"]["status"], run.results["fails.ipynb"]["status"]) == ("failed", "passed")
    # The release's result was read as one that passed, and the state that it had kept was found and deleted.
    (last_passed,) = out.glob("last-passed/*")
    assert read_json(last_passed / "result.json")["fingerprint"] == before["fingerprint"]
    assert (last_passed / "files/made.csv").read_text() == ",n\n0,1.5\n1,2.5\n"
    assert list(out.glob(".state/**/variables.bin")) == []
