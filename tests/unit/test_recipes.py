"""Recipes and the store of builds, as far as they go without building. test_built_images.py has the rest."""

import os
import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from firecell import InvalidRequest
from firecell._images import build, debian, layers, recipe, steps, store, workspace
from support import REPOSITORY
from support.image import write_build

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
    return next((step.title for step, same in pairs if step.inputs != same.inputs), None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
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
    assert [step.inputs for step in child.steps[: child.inherited]] == [step.inputs for step in parent.steps]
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
    "must be saved as UTF-8.*can't decode byte 0xe9": b'warm_up = "\xe9"',
    "must be saved as UTF-8.*position 0": FULL.encode("utf-16"),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_an_unfit_recipe_is_refused_with_the_reason(plan, reason):
    with pytest.raises(InvalidRequest, match=reason):
        plan(UNFIT[reason])


@given(st.lists(st.lists(st.sampled_from(["/a", "/b", "/c", "", "$PATH"]), max_size=4), min_size=1, max_size=4))
def test_search_paths_add_up_with_the_latest_first(paths):
    merged = recipe.merge_env(*({"PATH": ":".join(path)} for path in paths))["PATH"]
    wanted = [entry for path in reversed(paths) for entry in path if entry.startswith("/")]
    assert merged == ":".join(sorted(set(wanted), key=wanted.index))


def test_the_analysis_extra_and_the_default_image_have_the_same_stack():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    embedded = {Requirement(one).name for one in project["dependencies"] + project["optional-dependencies"]["analysis"]}
    in_image = {Requirement(one).name for one in recipe.load().pip}
    stack = "numpy pandas pyarrow polars duckdb scipy scikit-learn statsmodels"
    stack += " matplotlib seaborn plotly openpyxl pillow"
    assert set(stack.split()) <= embedded & in_image


def add_layers(images, wanted, time=1):
    stack = []
    for step in wanted:
        stack.append(f"{layers.key_of(stack, step.inputs)}-{time}")
        images.layers.files(stack[-1]).mkdir(parents=True, exist_ok=True)
    return stack


@pytest.mark.parametrize("change", ["boot script", "Debian's packages", "forced step"])
def test_an_image_is_outdated_by_all_that_went_into_it(tmp_path, monkeypatch, plan, change):
    images, before = store.ImageStore(tmp_path / "data"), plan(FULL)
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
    space = workspace.BuildWorkspace(store.ImageStore(tmp_path), tmp_path, None, print)
    with pytest.raises(InvalidRequest, match="app changed while"):
        step.make(steps.StepContext(space, [], tmp_path / "layer", {}, print))
