"""Install packages by way of a cell, so that hooks, the audit trail, limits and an exported notebook all have it."""

import re
import shlex

from firecell._errors import Forbidden, InstallFailed
from firecell._models.executions import Execution, ExecutionRequest
from firecell._models.packages import Installation, InstallRequest
from firecell._models.parsing import build_request
from firecell._sandbox.sandbox import LiveSandbox
from firecell_guest._wire.messages import WARNING_START

_DEFAULT_TIMEOUT_S = 600.0
_OUTPUT_TAIL_CHARS = 2000
_MAX_REFUSALS = 3
# A password, or a token in the place of a user's name.
_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@|https?://([^\s/:]+):?@", re.IGNORECASE)
_SUCCESS = re.compile(r"^Successfully installed (.*)", re.MULTILINE)


def cell_for(request: InstallRequest) -> str:
    """Write the cell's code. It names each password by a variable, to keep it from all who can read the code."""
    names = _password_names(request)

    def quoted(word: str) -> str:
        if not (found := _PASSWORD.search(word)):
            return shlex.quote(word)
        start, end = found.span(found.lastindex or 0)
        return f'{shlex.quote(word[:start])}"${names[word[start:end]]}"{shlex.quote(word[end:])}'

    options = ["--no-color", "--no-input", "--progress-bar=off"]
    options += ["--upgrade"] * request.upgrade + [f"--index-url={request.index_url}"] * bool(request.index_url)
    return (
        f"%pip install {' '.join(map(quoted, [*options, '--', *request.requirements]))}\n"
        "if _exit_code:\n"
        "    raise RuntimeError(f'pip ended with status {_exit_code}')"
    )


def _password_names(request: InstallRequest) -> dict[str, str]:
    found = map(_PASSWORD.search, [request.index_url or "", *request.requirements])
    passwords = dict.fromkeys(one[one.lastindex or 0] for one in found if one)
    return {password: f"FIRECELL_PASSWORD_{number}" for number, password in enumerate(passwords, 1)}


async def install(sandbox: LiveSandbox, request: InstallRequest) -> Installation:
    timeout = request.timeout or min(_DEFAULT_TIMEOUT_S, sandbox.longest_timeout_s or _DEFAULT_TIMEOUT_S)
    env = {name: password for password, name in _password_names(request).items()}
    run = await sandbox.executions.run(
        build_request(ExecutionRequest, code=cell_for(request), env=env or None, timeout=timeout)
    )
    output = run.stdout.replace("\r\n", "\n")
    if run.denied and run.error:
        raise Forbidden(run.error.message)
    if run.status != "ok":
        raise InstallFailed(_why(run, output))
    packages = (word.rpartition("-") for line in _SUCCESS.findall(output)[-1:] for word in line.split())
    return Installation(
        execution_id=run.id,
        installed={name: version for name, _, version in packages},
        warnings=[
            line.removeprefix(WARNING_START) for line in run.stderr.splitlines() if line.startswith(WARNING_START)
        ],
        output=output,
    )


def _why(run: Execution, output: str) -> str:
    stopped = [contact for contact in run.network if contact.reason][:_MAX_REFUSALS]
    causes = [
        f"The network policy refused it: {one.reason}." if one.outcome == "refused" else f"{one.reason}."
        for one in stopped
    ]
    causes += [f"It met the limit `{name}`, which is {most:g}." for name, most in run.limits_hit.items()]
    if run.error and run.error.name != "RuntimeError":
        causes.append(run.error.message)
    return "\n".join(["pip did not finish the install.", *causes, output[-_OUTPUT_TAIL_CHARS:].strip()]).strip()
