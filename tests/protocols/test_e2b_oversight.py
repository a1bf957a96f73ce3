"""E2B's clients under the operator's hooks, and across a restart of the gateway."""

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from support.e2b import pointed_at
from support.hooks import ObedientHook, serving, write_config
from support.restart import Site


def test_hooks_judge_cells_and_commands_and_a_token_outlasts_its_gateway(backend, tmp_path):
    with serving(ObedientHook()) as url, Site(tmp_path, backend) as site:
        hooks = f'[[hooks.before]]\nurl = "{url}"\n[[hooks.after]]\nurl = "{url}"'
        site.start(config := f"--config={write_config(tmp_path, hooks)}")
        with pointed_at(site.gateway):
            sandbox = Sandbox.create()
            denied, withheld = (sandbox.run_code(f"print('seen')  # {stage}:deny") for stage in ("before", "after"))
            assert denied.logs.stdout == withheld.logs.stdout == []
            assert all("as told" in run.error.value for run in (denied, withheld))
            frames = "import pandas as pd\nfor rows in (2, 200): display(pd.DataFrame({'n': range(rows)}))"
            assert [result.data for result in sandbox.run_code(frames).results] == [{"n": [0, 1]}, None]
            for stage in ("before", "after"):
                with pytest.raises(e2b.SandboxException, match="as told"):
                    sandbox.commands.run(f"echo seen  # {stage}:deny", on_stdout=pytest.fail)
            assert sandbox.commands.run("echo allowed | tee kept.txt").stdout == "allowed\n"
            with pytest.raises(e2b.SandboxException, match="hooks"):
                sandbox.files.read("/etc/passwd")
            with pytest.raises(e2b.SandboxException, match="public_ports"):
                Sandbox.create(network={"allow_public_traffic": True})
            signed = sandbox.download_url("kept.txt").removeprefix(site.gateway.url)
        site.restart(config)
        assert site.http.get(signed).text == "allowed\n"
        site.ask("DELETE", f"sandboxes/{sandbox.sandbox_id}")
