"""Reading all of a root through runsc, whose EROFS driver is its own and has misread sound folders."""

import asyncio
import json
import re

from firecell._backends.gvisor import runsc
from firecell._backends.gvisor.jail import RunscJail
from firecell._backends.jail import MonitorError
from firecell._backends.supervision.packets import readable
from firecell._backends.supervision.supervisor import SupervisorClient
from firecell._errors import SandboxFailed
from firecell._images import erofs
from firecell._images.store import PYTHON_PREFIX

_READ_S = 600.0
# runsc mounts over these.
_HIDDEN = re.compile(rb"/(dev|proc|sys|tmp|opt/firecell)(/|\Z)")
_PROGRAM = """
import json, os
def is_whole(folder, size):
    try:
        with os.scandir(folder) as entries:
            return len([entry.stat(follow_symlinks=False) for entry in entries]) >= size
    except OSError:
        return False
misread = [folder for folder, size in json.load(open(3)) if not is_whole(folder.encode("latin-1"), size)]
print("misread:", len(misread), *(ascii(folder[:200]) for folder in misread[:5]))
"""


async def check(jail: RunscJail, supervisor: SupervisorClient) -> None:
    """List each folder and look up each entry, in a jail that has been populated. Raises SandboxFailed for a fault."""
    sizes = await asyncio.to_thread(erofs.folder_sizes, jail.root / runsc.ROOT)
    visible = [(folder.decode("latin-1"), size) for folder, size in sizes.items() if not _HIDDEN.match(folder)]
    jail.write(runsc.CODE, json.dumps(visible).encode())
    spec = json.loads(runsc.oci_spec(runsc.Features(root=True)))
    spec["process"]["args"] = [f"{PYTHON_PREFIX}/bin/python", "-I", "-S", "-c", _PROGRAM]
    jail.write(runsc.SPEC_FILE, json.dumps(spec).encode())
    await jail.start(supervisor, runsc.BOOT, None, None)
    await asyncio.wait_for(readable(jail.handles[0]), _READ_S)
    if not (found := re.search(r"^misread: (\d+)", await jail.error_output(is_ending=False), re.MULTILINE)):
        raise MonitorError("Python did not run to its end")
    if count := int(found[1]):
        raise SandboxFailed(
            f"it misreads {count} of the folders. Releases before 20260504 cannot read a large folder with names of "
            "over 120 bytes, so shorten those or use a later runsc. Otherwise, build again with --force."
        )
