"""Every code block in the README and the manual is run or validated, or says why it is not.

With no marker, `python` and `sh` blocks run, in order, in a folder that their page shares; they can reach only
support.docs.ExampleNetwork. `toml` must be a configuration, `json` must parse, and `text` is no example. A comment on
the line above a block says otherwise:

<!-- example: prints TEXT -->              it runs, and its output has TEXT
<!-- example: file NAME -->                it is saved as NAME for the blocks below it
<!-- example: as DOTTED.NAME -->           JSON or TOML of that msgspec type, or a file that this function reads
<!-- example: usage -->                    a synopsis, whose commands and flags must exist
<!-- example: tested by FILE::TEST -->     that test does what the block does
<!-- example: not run: REASON -->

The syntax of all is checked, and so is each `firecell` command and each file of the repository that a script names.
"""

import ast
import json
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from firecell._cli.main import _parser
from firecell._config import load_config
from support import REPOSITORY, leaves
from support.docs import PAGES, Block, ExampleNetwork, blocks_of, examples, simple_commands

BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def check_firecell_commands(script):
    for words in simple_commands(script):
        # Another program may be told to start it, after `--`.
        words = words[words.index("--") + 1 :] if "--" in words and Path(words[0]).name != "firecell" else words
        if words and Path(words[0]).name == "firecell":
            try:
                _parser().parse_args(words[1:])
            except SystemExit as stop:
                assert stop.code == 0, f"firecell does not accept {words[1:]}"  # noqa: PT017
    for name in re.findall(r"(?<![\w/.-])(?:benchmarks|examples|notebooks|tests)/[\w/.-]*", script):
        assert (REPOSITORY / name).exists(), f"the repository has no {name}"


def check_usage(synopsis):
    first, *entries = re.split(r"^(?=firecell )", synopsis, flags=re.MULTILINE)
    assert not first, "a synopsis starts with firecell"
    for entry in entries:
        name = re.match(r"firecell [a-z0-9]+(?: [a-z]+\b(?! ?\||.* \| [a-z]))?", entry)[0]
        commands = [one for one in leaves(_parser()) if f"{one.prog} ".startswith(f"{name} ")]
        assert commands, f"there is no `{name}`"
        known = {flag for command in commands for flag in command._option_string_actions}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", entry)) <= known


def check_data(block, folder, monkeypatch):
    value = tomllib.loads(block.text) if block.language == "toml" else json.loads(block.text)
    if block.marker == "as":
        reader = pkgutil.resolve_name(block.argument)
    elif block.marker is None and block.language == "toml":
        reader = load_config
    else:
        return
    if isinstance(reader, type):
        msgspec.convert(value, reader)
        assert set(value) <= set(reader.__struct_encode_fields__)
        return
    for name in re.findall(r'_env = "(\w+)"', block.text):
        monkeypatch.setenv(name, "not-a-secret")
    (file := folder / f"example.{block.language}").write_text(block.text)
    reader(file)


def check(block, folder, monkeypatch):
    assert block.marker != "unknown", f"the top of this file lists the markers, and has no {block.argument}"
    assert block.marker in (None, "usage") or block.argument, "the marker is not complete"
    assert block.marker != "prints" or block.is_run, "only Python and shell are run"
    if block.marker == "tested by":
        file, _, test = block.argument.partition("::")
        assert f"def {test}(" in (REPOSITORY / file).read_text(), f"there is no {block.argument}"
    if block.language in ("toml", "json"):
        check_data(block, folder, monkeypatch)
    elif block.marker == "usage":
        check_usage(block.text)
    else:
        assert block.marker != "as", "only JSON and TOML have a type"
        assert block.marker or block.is_run or block.language == "text", "nothing runs this block, so it needs a marker"
    if block.language == "python":
        ast.parse(block.text)
    elif block.language == "sh" and block.marker != "usage":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        check_firecell_commands(block.text)
    elif block.language == "console":
        check_firecell_commands("\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE)))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_is_valid_and_accounted_for(block, tmp_path, monkeypatch):
    check(block, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("marker", "language", "text"),
    [
        ("", "", "a block of no language"),
        ("", "js", "1"),
        ("", "json", "{1}"),
        ("", "toml", "[limitz]"),
        ("skip", "sh", "true"),
        ("not run:", "sh", "true"),
        ("not run: slow", "python", "1 +"),
        ("not run: slow", "sh", "sudo A=1 .venv/bin/firecell image build --quickly"),
        ("not run: slow", "sh", "true  # a comment\nkey=$(firecell key make acme)"),
        ("not run: slow", "sh", "uv run python benchmarks/absent.py"),
        ("tested by tests/docs/test_docs.py::test_absent", "sh", "true"),
        ("usage", "sh", "firecell image rm [--force]"),
        ("usage", "sh", "firecell image polish"),
        ("as firecell.Usage", "json", '{"wall_ms": 1, "cpu_ms": 1, "peak_memory_bytes": 1, "extra": 1}'),
    ],
)
def test_a_wrong_block_is_caught(marker, language, text, tmp_path, monkeypatch):
    (block,) = blocks_of("page.md", f"{marker and f'<!-- example: {marker} -->'}\n```{language}\n{text}\n```\n")
    with pytest.raises((AssertionError, SyntaxError, ValueError)):
        check(block, tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with ExampleNetwork.opened(tmp_path_factory.mktemp("docs")) as opened:
        yield opened


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if block.is_run}))
def test_a_pages_examples_run(network, page):
    home = network.home_for(page)
    for block in blocks_of(page):
        if block.marker == "file":
            (home / block.argument).parent.mkdir(parents=True, exist_ok=True)
            (home / block.argument).write_text(block.text)
        elif block.is_run:
            done = network.run(block, home)
            assert done.returncode == 0, f"{block}\n{done.stdout}\n{done.stderr}"
            assert block.argument in done.stdout, block


def test_examples_have_no_network_but_their_own_loopback(network, tmp_path):
    code = "import os, socket; print(socket.if_nameindex(), os.readlink('/proc/self/ns/net'))"
    interfaces, namespace = network.run(Block("", 0, "python", code, None, ""), tmp_path).stdout.rsplit(maxsplit=1)
    assert "'lo'" in interfaces
    assert namespace != str(Path("/proc/self/ns/net").readlink())


@pytest.mark.parametrize(("code", "decision"), [("%pip install polars", "hold"), ("1 + 1", "allow")])
def test_the_manuals_hook_holds_an_install(code, decision):
    (hook,) = examples("docs/operations/hooks.md", "python")
    question = json.loads(examples("docs/operations/hooks.md", "json")[0])
    question["submission"]["code"] = code
    answer = subprocess.check_output([sys.executable, "-c", hook], input=json.dumps(question), text=True)
    assert json.loads(answer)["decision"] == decision
