"""The kernelspecs on Jupyter's path."""

import contextlib
from pathlib import Path

import msgspec
from jupyter_core.paths import jupyter_path

# Deno's one spec says that it is for TypeScript, and runs both.
_STAND_INS = {"javascript": "typescript"}
_MAX_SPEC_BYTES = 2**16


class KernelSpec(msgspec.Struct):
    argv: list[str]
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"
    folder: str = ""


def find_spec(language: str) -> KernelSpec | None:
    """Find a language's kernelspec. jupyter_client would read whatever a cell has put there, such as a pipe."""
    specs = []
    for root in jupyter_path("kernels"):
        for file in sorted(Path(root).glob("*/kernel.json")):
            with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
                if file.is_file() and file.stat().st_size <= _MAX_SPEC_BYTES:
                    specs.append(spec := msgspec.json.decode(file.read_text("utf-8-sig"), type=KernelSpec))
                    spec.folder = str(file.parent)
    names = (language, _STAND_INS.get(language))
    return next((spec for name in names for spec in specs if spec.argv and spec.language.lower() == name), None)
