"""Rules for the source as a whole."""

import ast
import re

import pytest

from support import REPOSITORY


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernel-image", {"firecell_guest"}),
        ("interpreter", {"firecell", "firecell_guest._wire", "firecell_guest._wire.handover"}),
        ("gateway", {"firecell", "firecell_gateway"}),
    ],
)
def test_imports_point_one_way(folder, allowed):
    strays = {
        (file.name, node.module)
        for file in (REPOSITORY / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("firecell")
        if not any(f"{node.module}.".startswith(f"{name}.") for name in allowed)
    }
    assert strays == ({("serve.py", "firecell_gateway._server")} if folder == "interpreter" else set())


def test_no_call_is_used_that_portable_pythons_lack():
    lacking = re.compile(r"\b(os|signal)\.(pidfd_\w+|memfd_create|eventfd\w*|closerange|unshare|setns)\(")
    sources = [
        file for folder in ("gateway", "interpreter", "kernel-image") for file in (REPOSITORY / folder).rglob("*.py")
    ]
    assert [file.name for file in sources if lacking.search(file.read_text())] == []


def test_the_manual_names_each_package_and_no_other():
    section = (REPOSITORY / "docs/architecture.md").read_text().split("## ")[1]
    named = []
    for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE):
        for name in re.findall(r"`(.*?)`", cell):
            # A bare name is beside the one before it.
            named.append(REPOSITORY / name if "/" in name else named[-1].parent / name)
    assert [folder for folder in named if not folder.is_dir()] == []
    assert {file.parent for file in REPOSITORY.glob("[gik]*/firecell*/*/__init__.py")} - set(named) == set()
