"""Rules for the source as a whole, and its agreement with docs/architecture.md. import-linter holds the layers."""

import ast
import re
import tomllib
from collections import Counter

from firecell._agent.protocol import BASELINE_SERVICES
from firecell._sandbox.state import TRANSITIONS
from support import REPOSITORY

SOURCES = [
    file for folder in ("gateway", "interpreter", "kernel-image") for file in (REPOSITORY / folder).rglob("*.py")
]
ARCHITECTURE = (REPOSITORY / "docs/architecture.md").read_text()


def test_no_call_is_used_that_portable_pythons_lack():
    lacking = re.compile(r"\b(os|signal)\.(pidfd_\w+|memfd_create|eventfd\w*|closerange|unshare|setns)\(")
    assert [file.name for file in SOURCES if lacking.search(file.read_text())] == []


def test_no_class_has_over_40_methods_and_no_folder_over_30_files():
    classes = [node for file in SOURCES for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)]
    for node in classes:
        assert len({one.name for one in node.body if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)}) <= 40, (
            node.name
        )
    sizes = Counter(file.parent for file in (*SOURCES, *(REPOSITORY / "tests").rglob("*.py")))
    assert [folder for folder, size in sizes.items() if size > 30] == []


def test_the_diagram_has_the_layers_that_are_enforced():
    drawn = {}
    for line in ARCHITECTURE.split("```text\n")[1].split("```")[0].splitlines():
        if line.startswith(" "):
            drawn[next(reversed(drawn))].append(line.strip().split("  ")[0])
        else:
            drawn[line.split("/")[1]] = []
    contracts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    enforced = {name: one["layers"] for one in contracts for name in one.get("containers", ()) if "." not in name}
    assert drawn == enforced


def test_the_table_of_states_has_the_transitions():
    rows = re.findall(r"^\| `([A-Z_]+)` \|.*\| (.*) \|$", ARCHITECTURE, re.MULTILINE)
    written = {(source, target) for source, targets in rows for target in re.findall(r"\w+", targets)}
    assert written == {(source.name, target.name) for (source, _), target in TRANSITIONS.items() if source != target}


def test_the_services_and_the_files_that_it_names_exist():
    assert set(re.findall(r"`(\w+)`", ARCHITECTURE)) >= BASELINE_SERVICES
    named = re.findall(r"`([\w/-]+\.py)`", ARCHITECTURE)
    known = [str(file) for file in (*SOURCES, *(REPOSITORY / "tests").rglob("*.py"))]
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in known)] == []
