"""A Debian repository of one package, made on the spot."""

import hashlib
import io
import tarfile


def _tar(files):
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"./{name}")
                member.size, member.mode = len(text), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
        return packed.getvalue()


def write_repository(folder, name, files, postinst):
    """Write a flat, unsigned repository. The folders of the package's `files` must be in the image."""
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
