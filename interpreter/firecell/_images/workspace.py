"""The workspace of a build: a temporary folder, and the running of commands on stacks of layers."""

import contextlib
import fcntl
import json
import os
import shutil
import ssl
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import firecell_guest
from firecell._errors import BackendUnavailable
from firecell._images import layers, store
from firecell._images.commands import SYSTEM_PATH, network_settings, run_unshared
from firecell._images.recipe import SCRATCH

OnLine = Callable[[str], None]
# Gives a context for a titled step, in which to report lines of output.
Progress = Callable[[str], contextlib.AbstractContextManager[OnLine]]

# Where a step finds the files that the host gives it.
FROM_HOST = "/.firecell"

_CERTIFICATE_SETTINGS = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


class BuildWorkspace:
    def __init__(self, images: store.ImageStore, folder: Path, progress: Progress, log: OnLine) -> None:
        self.images = images
        self.layers = images.layers
        self.progress = progress
        self.log = log
        self._folder = folder

    def new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        folder.chmod(0o755)
        return folder

    def run_inside(
        self,
        stack: Sequence[str],
        changes: Path,
        script: str,
        on_line: OnLine,
        env: Mapping[str, str],
        scaffold: Path | None = None,
    ) -> None:
        """Run a shell script as a confined root of `stack`. `scaffold` is one more layer, which is not kept."""
        scaffold = scaffold or self.new_folder()
        for folder in (*SCRATCH, "/dev", "/proc", "/etc", FROM_HOST):
            (scaffold / folder[1:]).mkdir(parents=True, exist_ok=True)
        scratch = {inside: self.new_folder() for inside in SCRATCH}
        scratch["/tmp"].chmod(0o1777)
        (scratch["/var/log"] / "apt").mkdir()
        settings = {"HOME": "/root", "LANG": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive", **network_settings()}
        for name in filter(os.path.exists, ("/etc/resolv.conf", "/etc/hosts")):
            shutil.copyfile(name, scaffold / name[1:])
        # A company's proxy may need the host's certificates.
        if certificates := ssl.get_default_verify_paths().cafile:
            shutil.copyfile(certificates, scaffold / FROM_HOST[1:] / "certificates.pem")
            settings |= dict.fromkeys(_CERTIFICATE_SETTINGS, f"{FROM_HOST}/certificates.pem")
        changes.mkdir()
        plan = {
            "layers": [self._from_layers(scaffold), *layers.stacked(stack)],
            "upper": self._from_layers(changes),
            "work": self._from_layers(self.new_folder()),
            "scratch": {inside: str(outside) for inside, outside in scratch.items()},
            "command": ["/bin/sh", "-e", "-c", script],
            "environment": {**env, **settings},
        }
        self._run(plan, self.new_folder(), script, on_line)

    def run_on_host(self, stack: Sequence[str], root: Path, command: Sequence[str | Path], on_line: OnLine) -> None:
        """Run a program of the host's, with `stack` mounted on the empty folder `root`."""
        plan = {"layers": layers.stacked(stack), "command": [*map(str, command)], "environment": {"PATH": SYSTEM_PATH}}
        self._run(plan, root, str(command[0]), on_line)

    def _run(self, plan: Mapping[str, object], root: Path, shown: str, on_line: OnLine) -> None:
        file = self.new_folder() / "plan.json"
        file.write_text(json.dumps({**plan, "folder": str(self.layers.folder), "root": str(root)}))
        path = f"PYTHONPATH={Path(firecell_guest.__file__).parent.parent}"
        run_unshared(
            ["env", path, sys.executable, "-P", "-S", "-m", "firecell_guest._jail.builder", file], on_line, shown
        )

    def _from_layers(self, path: Path) -> str:
        return os.path.relpath(path, self.layers.folder)


@contextlib.contextmanager
def build_lock(images: store.ImageStore) -> Iterator[None]:
    """Hold the lock that allows one build or removal at a time. Raises BackendUnavailable if it is taken."""
    with contextlib.ExitStack() as held:
        held.callback(os.close, lock := os.open(images.folder, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackendUnavailable(f"another build is running in {images.folder}") from None
        yield


@contextlib.contextmanager
def open_workspace(images: store.ImageStore, progress: Progress, log: OnLine) -> Iterator[BuildWorkspace]:
    """Take the build lock, and yield a workspace that is removed afterwards."""
    images.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with build_lock(images), contextlib.ExitStack() as held:
        held.callback(os.umask, os.umask(0o022))
        folder = images.folder / ".build"
        # A build that was killed leaves its folder.
        store.remove_tree(folder)
        folder.mkdir(mode=0o700)
        held.callback(store.remove_tree, folder)
        yield BuildWorkspace(images, folder, progress, log)
