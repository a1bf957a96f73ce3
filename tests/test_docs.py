"""The examples in the manual run as written."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import REPOSITORY, TOKEN


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


@pytest.fixture
def environment(gateway):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return {"PATH": path, "FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/audit.md",
        "docs/limits.md",
        "docs/tenants.md",
        *(f"docs/{name}.md" for name in ("sdk", "files", "executions", "tables", "charts", "agents", "state")),
    ],
)
def test_the_python_examples_run(environment, tmp_path, page):
    commands = [[sys.executable, "-c", code] for code in examples(page, "python")]
    assert {subprocess.run(command, env=environment, cwd=tmp_path).returncode for command in commands} == {0}


@pytest.mark.skipif(not shutil.which("curl"), reason="the example uses curl, which is not installed")
def test_the_curl_example_gets_a_table(environment):
    (script,) = examples("docs/http.md", "sh")
    assert '"rows":[["North",3.5]]' in subprocess.check_output(["bash", "-ec", script], env=environment, text=True)
