"""The sandboxes' `python` and `pip`."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from firecell_guest._packages import layer
from firecell_guest._wire.layout import ENVIRONMENT, PREFIX, STARTUP

PYTHON = f"{ENVIRONMENT}/bin/python"


def _package_folders(prefix: str) -> list[str]:
    places = {"base": prefix, "platbase": prefix}
    return list(dict.fromkeys(sysconfig.get_path(kind, "venv", places) for kind in ("purelib", "platlib")))


OWN_FOLDERS = _package_folders(PREFIX)
_SITE_FOLDERS = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
IMAGE_FOLDERS = [folder for folder in _SITE_FOLDERS if not folder.startswith((PREFIX, ENVIRONMENT))]


def make_environment() -> None:
    """Make the virtual environment. It is done once, before any sandbox, and none can change it."""
    venv.create(ENVIRONMENT, symlinks=True)
    root, packages = Path(ENVIRONMENT), Path(_package_folders(ENVIRONMENT)[0])
    # Jupyter and others look for their data under `sys.prefix`.
    for name in ("etc", "share"):
        (root / name).symlink_to(Path(sys.prefix, name))
    for name in ("pip", "pip3", "pip{}.{}".format(*sys.version_info)):
        (root / "bin" / name).write_text(f'#!/bin/sh\nexec {PYTHON} -P -m pip "$@"\n')
        (root / "bin" / name).chmod(0o755)
    start = f"import _firecell_layer; _firecell_layer.apply{(PREFIX, OWN_FOLDERS, IMAGE_FOLDERS)!a}\n"
    (packages / "firecell.pth").write_text(start)
    # The image's own scripts name its interpreter, which finds this by PYTHONPATH.
    os.mkdir(STARTUP)
    Path(STARTUP, "sitecustomize.py").write_text(f"import sys\n\nif sys.prefix == {sys.prefix!a}:\n    {start}")
    for folder in (packages, Path(STARTUP)):
        shutil.copyfile(layer.__file__, folder / "_firecell_layer.py")
