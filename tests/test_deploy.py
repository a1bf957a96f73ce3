"""The files in deploy/, as far as they can be tried without systemd or Kubernetes."""

import configparser
import shlex
import signal

from restart_support import Site
from support import REPOSITORY

DEPLOY = REPOSITORY / "deploy"


def test_the_units_command_keeps_a_running_cell_through_a_restart(backend, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string((DEPLOY / "firecell.service").read_text().replace("\\\n", ""))
    _, command, *arguments = shlex.split(unit["Service"]["ExecStart"])
    # Only the gateway gets the signal, here as there.
    assert (command, unit["Service"]["KillMode"]) == ("serve", "process")
    # An ordinary user has no cgroups.
    (config := tmp_path / "soft.toml").write_text(
        (DEPLOY / "firecell.toml").read_text().replace("require_hard = true", "")
    )
    arguments += [f"--backend={backend}", f"--data-dir={tmp_path / 'data'}", f"--config={config}"]
    with Site(tmp_path, backend) as site:
        site.start(*arguments)
        box = site.create()
        cell = site.begin(box, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('ended')")
        site.stop(signal.SIGTERM)
        site.start(*arguments)
        site.write(box, "go")
        assert site.outcome(box, cell)["stdout"] == "begun\nended\n"
        site.ask("DELETE", f"sandboxes/{box}")
