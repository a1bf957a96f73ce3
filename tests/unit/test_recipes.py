"""Recipes and the store of builds, as far as they go without building. test_built_images.py has the rest."""

import fcntl
import json
import os
import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from firecell import InvalidRequest, Sandbox
from firecell._images import build, choice, debian, layers, recipe, steps, store, usage, variables, workshop
from support import REPOSITORY, firecell

FULL = '''
apt = ["jq"]
pip = ["humanize>=4"]
run = ["echo built > /opt/note"]
warm_up = """
    if True:
        greeting = "héllo"
"""
[files]
"/opt/app" = "app"
[env]
A = "1"
'''


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text("1")

    def plan_of(content, name="mine"):
        (path := tmp_path / f"{name}.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return steps.plan_for(recipe.chain(path, lambda _: None))

    return plan_of


def first_difference(one, other):
    pairs = zip(one.steps, other.steps, strict=True)
    return next((step.title for step, twin in pairs if step.facts != twin.facts), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_means_the_same_however_it_is_saved(plan, encoding):
    saved = plan(f"# A comment.\n{FULL}".replace("\n", "\r\n").encode(encoding))
    assert (saved.digest, saved.warm_ups) == (plan(FULL).digest, [("mine", 'if True:\n    greeting = "héllo"')])


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ("héllo", "bye", None),
        ('A = "1"', 'A = "2"', "Command 1 of mine"),
        ("/opt/app", "/srv/app", "Files of mine"),
        ("humanize", "tabulate", "pip packages of mine"),
        ("jq", "bc", "apt packages of mine"),
    ],
)
def test_a_change_leaves_the_steps_before_it_alone(plan, old, new, step):
    before, after = plan(FULL), plan(FULL.replace(old, new))
    assert (first_difference(before, after), before.digest != after.digest) == (step, True)


def test_files_count_by_content_and_not_by_time(plan, tmp_path):
    file, digests = tmp_path / "app/main.py", [plan(FULL).digest]
    os.utime(file, (0, 0))
    assert plan(FULL).digest == digests[0]
    for change in (lambda: file.write_text("2"), lambda: file.chmod(0o755), lambda: file.rename(file.with_stem("b"))):
        change()
        digests.append(plan(FULL).digest)
    assert len(set(digests)) == len(digests)


def test_a_recipe_has_the_steps_variables_and_warm_up_of_those_that_it_extends(plan):
    parent = plan('extends = "polyglot"\nwarm_up = "a = 1"\nenv = {A = "1", B = "1", PATH = "/a"}', "parent")
    child = plan('extends = "parent.toml"\napt = ["jq"]\nwarm_up = "b = a"\nenv = {B = "2", PATH = "/b:$PATH"}')
    assert [step.facts for step in child.steps[: child.inherited]] == [step.facts for step in parent.steps]
    assert "apt packages of polyglot" in [step.title for step in child.steps]
    assert child.env == {"A": "1", "B": "2", "PATH": "/b:/a"}
    assert child.warm_ups == [("parent", "a = 1"), ("mine", "b = a")]


UNFIT = {
    "unknown field `pips`": 'pips = ["a"]',
    "line 2": "\napt = jq",
    "Expected `array`": 'apt = "jq"',
    "names no package": 'apt = ["jq; reboot"]',
    "'--index-url=x', which names no": 'pip = ["--index-url=x"]',
    "cannot set 'HOME'": 'env = {HOME = "/"}',
    "cannot set 'A=B'": 'env = {"A=B" = "1"}',
    "a path such as": 'files = {"app" = "app"}',
    "/home/user of its own": 'files = {"/opt/../home/user/app" = "app"}',
    "keeps no /root": 'files = {"/root/.Rprofile" = "app"}',
    "absent, which cannot be read": 'files = {"/opt/a" = "absent"}',
    "no file, folder or link": 'files = {"/opt/a" = "/dev/null"}',
    "both `extends` and `base`": 'extends = "browser"\nbase = "a.tar"',
    "is not a file": 'base = "a.tar"',
    "no recipe named 'nope'.*browser, default, polyglot": 'extends = "nope"',
    "extends itself": 'extends = "./mine.toml"',
    "more than 64 KiB": "#" * 70_000,
    "more than 24 KiB": f'warm_up = "{"x" * 30_000}"',
    "recursion|nest": "apt = " + "[" * 20_000,
    "can't decode": b'warm_up = "\xe9"',
}


@pytest.mark.parametrize("reason", UNFIT)
def test_an_unfit_recipe_is_refused_with_the_reason(plan, reason):
    with pytest.raises(InvalidRequest, match=reason):
        plan(UNFIT[reason])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "cannot read the recipe"),
        (["browser", "--name=../up"], "cannot name an image"),
        (["browser", "--name=default"], "only firecell's own recipe"),
        (["--backend=process"], "own environment"),
    ],
)
def test_a_build_that_makes_no_sense_is_refused_before_it_begins(tmp_path, arguments, message):
    done = firecell("image", "build", *arguments, "--data-dir=data", cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@given(st.lists(st.lists(st.sampled_from(["/a", "/b", "/c", "", "$PATH"]), max_size=4), min_size=1, max_size=4))
def test_search_paths_add_up_with_the_latest_first(paths):
    merged = variables.merge(*({"PATH": ":".join(path)} for path in paths))["PATH"]
    wanted = [entry for path in reversed(paths) for entry in path if entry.startswith("/")]
    assert merged == ":".join(sorted(set(wanted), key=wanted.index))


def test_the_analysis_extra_and_the_default_image_have_the_same_stack():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    embedded = {Requirement(one).name for one in project["dependencies"] + project["optional-dependencies"]["analysis"]}
    in_image = {Requirement(one).name for one in recipe.load().pip}
    stack = "numpy pandas pyarrow polars duckdb scipy scikit-learn statsmodels"
    stack += " matplotlib seaborn plotly openpyxl pillow"
    assert set(stack.split()) <= embedded & in_image


def test_an_image_that_was_not_built_is_refused_and_the_default_is_named(where, gateway):
    with pytest.raises(InvalidRequest, match="no image named 'absent', only default"):
        Sandbox(**where, image="absent")
    for name in ("../default", ".builds", "default\n", ""):
        assert gateway.http.post("/v1/sandboxes", json={"image": name}).status_code == 400
    with Sandbox(**where, image="default") as box:
        assert box.info().image == "default"


def write_build(folder, name, stack, **more):
    """As the first release of format 2 wrote it."""
    manifest = {"format": 2, "recipe_digest": "0", "guest_kernel": "", "built_at": "2026-12-26T10:00:00Z"}
    manifest |= {"build": name, "layers": stack, "env": {}, "warm_ups": [], "recipe": "/gone.toml", "boot": None}
    folder.mkdir(parents=True)
    (folder / "image.json").write_text(json.dumps(manifest | more))


def add_layers(images, wanted, time=1):
    stack = []
    for step in wanted:
        stack.append(f"{layers.key_of(stack, step.facts)}-{time}")
        images.layers.files(stack[-1]).mkdir(parents=True, exist_ok=True)
    return stack


@pytest.mark.parametrize("change", ["boot script", "Debian's packages", "forced step"])
def test_an_image_is_outdated_by_all_that_went_into_it(tmp_path, monkeypatch, plan, change):
    images, before = store.Images(tmp_path / "data"), plan(FULL)
    stack, boot = add_layers(images, before.steps), add_layers(images, steps.boot_steps())[-1]
    write_build(images.folder / "mine", "b", stack, recipe_digest=before.digest, boot=boot)
    assert build.is_up_to_date(images, images.find("mine"), plan(FULL))
    if change == "boot script":
        monkeypatch.setattr(recipe, "FOLDER", shutil.copytree(recipe.FOLDER, tmp_path / "recipes"))
        (recipe.FOLDER / "initramfs-init.sh").write_text("mended")
    elif change == "Debian's packages":
        monkeypatch.setattr(debian, "_ALWAYS_INSTALLED", ("python3",))
    else:
        add_layers(images, before.steps[:1], time=2)
    assert not build.is_up_to_date(images, images.find("mine"), plan(FULL))


def test_files_that_change_during_a_build_are_not_cached_as_what_they_were(tmp_path, plan):
    (step,) = (one for one in plan(FULL).steps if one.title == "Files of mine")
    (tmp_path / "app/main.py").write_text("2")
    shop = workshop.Workshop(store.Images(tmp_path), tmp_path, None, print)
    with pytest.raises(InvalidRequest, match="app changed while"):
        step.make(steps.Bench(shop, [], tmp_path / "layer", {}, print))


def test_only_builds_that_nothing_uses_are_swept_with_their_layers(tmp_path):
    images = store.Images(tmp_path / "data")
    for name in ("named", "running", "paused", "unused"):
        write_build(images.builds_folder / name, name, ["shared", name])
        images.layers.files(name).mkdir(parents=True)
    images.layers.files("shared").mkdir(parents=True)
    write_build(images.folder / "mine", "named", ["shared", "named"])
    (tmp_path / "data/kept/snapshots/cp1").mkdir(parents=True)
    usage.note_in_snapshot(images, "paused", tmp_path / "data/kept/snapshots/cp1")
    images = store.Images((tmp_path / "data").rename(tmp_path / "moved"))
    fcntl.flock(lock := os.open(images.builds_folder / "running", os.O_RDONLY), fcntl.LOCK_SH)
    usage.sweep(images)
    assert sorted(images.layers.all()) == ["named", "paused", "running", "shared"]
    os.close(lock)
    (tmp_path / "moved/kept/snapshots/cp1/image").unlink()
    usage.sweep(images)
    assert ([one.folder.name for one in images.builds()], len(images.layers.all())) == (["named"], 2)


def test_an_image_for_the_process_backend_sets_no_other_up(tmp_path):
    write_build(tmp_path / "images/mine", "b", ["layer"])
    assert choice.read(tmp_path) is None
    (listed,) = json.loads(firecell("image", "list", "--json", "--data-dir=.", cwd=tmp_path).stdout)["images"]
    assert (listed["backends"], listed["state"], "/gone.toml" in listed["detail"]) == (["process"], "unknown", True)
