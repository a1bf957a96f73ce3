"""The host's handle on one template process, by way of its supervisor."""

import contextlib
import errno
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from firecell._backends import cgroups
from firecell._backends.process import view
from firecell._backends.supervision.packets import SetupError
from firecell._backends.supervision.supervisor import SupervisorClient, make_run_dir
from firecell._config import OPERATORS_PATHS
from firecell._errors import BackendUnavailable
from firecell._models.machines import ImageBuild
from firecell._util import data_dir as _data_dir

_NAMESPACE_REMEDY = """\
The process backend needs user namespaces, and this machine forbids them or what is done in them.
  Ubuntu 23.10 and later: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
  Other systems: sudo sysctl -w user.max_user_namespaces=15000 (older Debian: kernel.unprivileged_userns_clone=1)
  Docker: run as an ordinary user, with --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
--security-opt systempaths=unconfined
firecell does not run code without isolation."""


class Template:
    """A warm interpreter under a supervisor, which removes the sandboxes' `run_dir` and `cgroups`."""

    def __init__(self, data_dir: Path | None, image: ImageBuild | None = None) -> None:
        self.data_dir = _data_dir.data_dir(data_dir)
        self.image = image
        # How many of its machines have not been killed.
        self.machines = 0
        if image:
            from firecell._backends.images import plan_for_image

            plan = plan_for_image(self.data_dir, image)
        else:
            plan = _plan_for_host(self.data_dir)
        # A sandbox's own folders must not cover these. The filtered ones that are in no bind are empty stand-ins.
        self.binds: list[str] = [*plan["binds"]]
        self.binds += [path for path in plan["filtered"] if not any(map(Path(path).is_relative_to, self.binds))]
        self.run_dir = make_run_dir(data_dir / "run" if data_dir else Path(tempfile.gettempdir()))
        with contextlib.ExitStack() as until_guarded:
            until_guarded.callback(shutil.rmtree, self.run_dir, ignore_errors=True)
            # It can be too long for a packet.
            (self.run_dir / "filtered.json").write_text(json.dumps(plan.pop("filtered")))
            self.cgroups = cgroups.make_parent(self.run_dir.name)
            if self.cgroups:
                until_guarded.callback(self.cgroups.remove)
            self.supervisor = SupervisorClient(
                "process", self.run_dir, self.cgroups.folders if self.cgroups else [], **plan
            )
            until_guarded.pop_all()

    async def warm(self) -> None:
        try:
            await self.supervisor.ready()
        except (SetupError, TimeoutError) as error:
            raise unavailable(error, self.supervisor.error_output()) from None


def _plan_for_host(data_dir: Path) -> dict[str, Any]:
    view.check_readable()
    binds, filtered = view.of_host([data_dir, *OPERATORS_PATHS])
    return {"binds": binds, "filtered": filtered, "environment": view.environment()}


def unavailable(error: Exception, output: str = "") -> BackendUnavailable:
    code = error.code if isinstance(error, SetupError) else None
    text = str(error)
    remedy = ""
    if code in (errno.EPERM, errno.EACCES, errno.ENOSPC):
        remedy = _NAMESPACE_REMEDY
    elif code == errno.ENOSYS:
        remedy = "The process backend needs Linux 5.14 or later."
    elif "libseccomp.so" in text:
        remedy = "Install libseccomp: the package is libseccomp2 on Debian and Ubuntu, and libseccomp elsewhere."
    return BackendUnavailable("\n".join(filter(None, [f"cannot start a sandbox: {text}", output.strip(), remedy])))
