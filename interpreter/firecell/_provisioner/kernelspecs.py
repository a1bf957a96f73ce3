"""Write and remove kernelspecs."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec
from jupyter_core.paths import jupyter_data_dir

from firecell._errors import InvalidRequest
from firecell._provisioner.settings import FILE_NAME, KernelspecSettings, token_file

PROVISIONER_NAME = "firecell"


def spec_folder(name: str, prefix: Path | None) -> Path:
    """Return the folder of a kernelspec. One that is not firecell's is never touched."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise InvalidRequest(f"a kernel's name is up to 100 letters, digits, `.`, `_` and `-`, not {name!r}")
    jupyter = prefix / "share" / "jupyter" if prefix else Path(jupyter_data_dir())
    folder = (jupyter / "kernels" / name.lower()).absolute()
    if folder.exists() and not (folder / FILE_NAME).is_file():
        raise InvalidRequest(f"{folder} is not a firecell kernel; choose another name")
    return folder


def install(
    folder: Path, display_name: str, settings: KernelspecSettings, token: str | None, with_provisioner: bool
) -> None:
    metadata: dict[str, object] = {"debugger": False, "supported_encryption": ["curve"]}
    if with_provisioner:
        metadata["kernel_provisioner"] = {"provisioner_name": PROVISIONER_NAME}
    data_dir = os.environ.get("FIRECELL_DATA_DIR")
    spec = {
        # Without -P, Python would import from the notebook's folder, outside any sandbox.
        "argv": [sys.executable, "-P", "-m", "firecell", "kernel", "launch", str(folder), "{connection_file}"],
        "display_name": display_name,
        "language": "python",
        # As a message, the interrupt that begins a restart could be late, and reach the next kernel.
        "interrupt_mode": "signal",
        # Jupyter takes each value for a template.
        "env": {"FIRECELL_DATA_DIR": os.path.abspath(data_dir).replace("$", "$$")} if data_dir else {},
        "metadata": metadata,
    }
    folder.mkdir(parents=True, exist_ok=True)
    # First, so that an earlier token never goes to a new gateway.
    token_file(folder).unlink(missing_ok=True)
    _replace(folder / FILE_NAME, _pretty(settings), 0o644)
    _replace(folder / "kernel.json", _pretty(spec), 0o644)
    if token:
        token_file(folder).parent.mkdir(0o700, parents=True, exist_ok=True)
        _replace(token_file(folder), token.encode(), 0o600)


def remove(folder: Path) -> None:
    token_file(folder).unlink(missing_ok=True)
    if not folder.exists():
        raise InvalidRequest(f"there is no kernel at {folder}")
    shutil.rmtree(folder)


def _pretty(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _replace(path: Path, content: bytes, mode: int) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(content)
    os.chmod(partial, mode)
    os.replace(partial, path)
