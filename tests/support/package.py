"""Package indexes on loopback, for pip and apt, with packages that are made on the spot."""

import hashlib
import io
import tarfile
import zipfile
from pathlib import Path


def wheel_files(name, version, files, requires=(), scripts=()):
    about = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
    files = {
        **files,
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": "[console_scripts]\n" + "\n".join(scripts),
    }
    return {**files, f"{about}/RECORD": "".join(f"{path},,\n" for path in (*files, f"{about}/RECORD"))}


def add_wheel(index: Path, name, version, files, **more):
    """Add a wheel to the index. The server lists each folder, which is all that a simple index needs."""
    (folder := index / name.replace("_", "-")).mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for inside, text in wheel_files(name, version, files, **more).items():
            wheel.writestr(inside, text)
    return path


def add_source(index: Path, name, version, code):
    """Add a source package with its own build backend. Its module says whether the build could see pandas."""
    files = wheel_files(name, version, {f"{name}.py": code})
    backend = f"""
import importlib.util, zipfile

def build_wheel(folder, *_, **__):
    files = {files!r}
    files["{name}.py"] += f"\\nBUILT_APART = {{importlib.util.find_spec('pandas') is None}}"
    with zipfile.ZipFile(f"{{folder}}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for inside, text in files.items():
            wheel.writestr(inside, text)
    return "{name}-{version}-py3-none-any.whl"
"""
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (folder := index / name).mkdir()
    with tarfile.open(folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
        for inside, text in {"backend.py": backend, "pyproject.toml": project}.items():
            member = tarfile.TarInfo(f"{name}-{version}/{inside}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def _tar(files):
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"./{name}")
                member.size, member.mode = len(text), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
        return packed.getvalue()


def write_repository(folder, name, files, postinst):
    """Write a flat, unsigned apt repository. The folders of the package's `files` must be in the image."""
    control = f"Package: {name}\nVersion: 1.0\nArchitecture: all\nMaintainer: nobody\nDescription: for a test\n"
    members = {
        "debian-binary": b"2.0\n",
        "control.tar": _tar({"control": control, "postinst": f"#!/bin/sh -e\n{postinst}\n"}),
        "data.tar": _tar(files),
    }
    package = b"!<arch>\n" + b"".join(
        f"{member:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data for member, data in members.items()
    )
    (folder / f"{name}.deb").write_bytes(package)
    place = f"Filename: {name}.deb\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    (folder / "Packages").write_text(control + place)
