"""Rules for the source as a whole."""

import ast
import re

import pytest

import firecell
from support import REPOSITORY


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernel-image", {"firecell_guest"}),
        ("interpreter", {"firecell", "firecell_guest._wire", "firecell_guest._custody"}),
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


def test_released_names_are_still_exported():
    released = """
        AsyncSandbox Axes Axis BackendUnavailable CapacityExceeded CellError Chart ClearEvent Column DiskFull EndEvent
        Event Execution FileChange FileNotFound FirecellError GatewayUnreachable InvalidRequest Limits RequestTooLarge
        Result ResultEvent Sandbox SandboxFailed SandboxInfo SandboxNotFound Series Table TextEvent Unauthorized Usage
    """
    assert sorted(name for name in vars(firecell) if not name.startswith("_")) == sorted(firecell.__all__)
    assert set(released.split()) <= set(firecell.__all__)
