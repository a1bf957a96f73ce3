"""Finding a kernelspec on Jupyter's path, and starting its program confined as the Python kernel is."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import string
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
from jupyter_core.paths import jupyter_path

from firecell_guest._agent.kernels.spawn import KernelProcess, fork_kernel, new_address, new_key
from firecell_guest._agent.languages.adapters import ADAPTERS, LanguageAdapter
from firecell_guest._agent.limits import ProcessLimits
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._wire.network import LOOPBACK

_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
# Deno's one spec says that it is for TypeScript, and runs both.
_STAND_INS = {"javascript": "typescript"}
_MAX_SPEC_BYTES = 2**16


class KernelSpec(msgspec.Struct):
    argv: list[str]
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"
    folder: str = ""


def find_spec(language: str) -> KernelSpec | None:
    """Find a language's kernelspec. jupyter_client would read whatever a cell has put there, such as a pipe."""
    specs = []
    for root in jupyter_path("kernels"):
        for file in sorted(Path(root).glob("*/kernel.json")):
            with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
                if file.is_file() and file.stat().st_size <= _MAX_SPEC_BYTES:
                    specs.append(spec := msgspec.json.decode(file.read_text("utf-8-sig"), type=KernelSpec))
                    spec.folder = str(file.parent)
    names = (language, _STAND_INS.get(language))
    return next((spec for name in names for spec in specs if spec.argv and spec.language.lower() == name), None)


@dataclass(frozen=True)
class LaunchedKernel:
    process: KernelProcess
    adapter: LanguageAdapter
    is_interrupted_by_message: bool
    connection_file: Path
    # What the process and its children write past the kernel's own capture, by the stream's name.
    pipes: dict[str, int]


def launch(
    language: str, cwd: str, environment: dict[str, str], limits: ProcessLimits, machine: VirtualMachine | None
) -> LaunchedKernel:
    spec, adapter, key = find_spec(language), ADAPTERS[language](), new_key()
    transport, address, ports = (
        ("ipc", new_address(), range(1, 6)) if adapter.has_ipc else ("tcp", LOOPBACK, _free_ports())
    )
    numbers = dict(zip(_CHANNELS, ports, strict=True))
    connection = {"transport": transport, "ip": address, "key": key.decode(), "signature_scheme": "hmac-sha256"}
    file = Path(f"/tmp/.kernel-{secrets.token_hex(8)}.json")
    pipes = [os.pipe(), os.pipe(), os.pipe()]
    (stdout, its_stdout), (stderr, its_stderr), (started, _) = pipes

    def run() -> None:
        os.dup2(its_stdout, 1)
        os.dup2(its_stderr, 2)
        try:
            if spec is None:
                raise FileNotFoundError(f"there is no longer a kernelspec for {language}")
            file.write_text(json.dumps(connection | {f"{name}_port": port for name, port in numbers.items()}))
            _exec_kernel(spec, file, adapter.environment | environment)
        except (OSError, ValueError) as error:
            os.write(2, str(error).encode(errors="replace"))
            os._exit(127)

    pid = fork_kernel(run, pipes, limits, machine, cwd)
    separator = "-" if adapter.has_ipc else ":"
    endpoints = {name: f"{transport}://{address}{separator}{numbers[name]}" for name in _CHANNELS if name != "hb"}
    # A kernel that is not ours drops the output that its reader is slow to take.
    process = KernelProcess(pid, endpoints, key, started, queued_messages=0)
    is_interrupted_by_message = spec is not None and spec.interrupt_mode == "message"
    return LaunchedKernel(process, adapter, is_interrupted_by_message, file, {"stdout": stdout, "stderr": stderr})


def _exec_kernel(spec: KernelSpec, connection_file: Path, environment: dict[str, str]) -> None:
    # A program inherits the signals that are ignored.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    argv = [
        word.replace("{connection_file}", str(connection_file)).replace("{resource_dir}", spec.folder)
        for word in spec.argv
    ]
    argv[0] = sys.executable if argv[0] in ("python", "python3") else shutil.which(argv[0]) or argv[0]
    whole = {**os.environ, **environment}
    whole |= {name: string.Template(value).safe_substitute(whole) for name, value in spec.env.items()}
    os.execve(argv[0], argv, whole)


def _free_ports() -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in _CHANNELS]
