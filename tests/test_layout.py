"""Imports point one way, and the public names stay put."""

import ast

import pytest

import firecell
from support import REPOSITORY


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("kernel-image", {"firecell_guest"}),
        ("interpreter", {"firecell", "firecell_guest._wire"}),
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


def test_released_names_are_still_exported():
    released = """
        AsyncSandbox Axes Axis BackendUnavailable CapacityExceeded CellError Chart ClearEvent Column DiskFull EndEvent
        Event Execution FileChange FileNotFound FirecellError GatewayUnreachable InvalidRequest Limits RequestTooLarge
        Result ResultEvent Sandbox SandboxFailed SandboxInfo SandboxNotFound Series Table TextEvent Unauthorized Usage
    """
    assert (
        sorted(name for name in vars(firecell) if not name.startswith("_"))
        == sorted(firecell.__all__)
        == released.split()
    )
