"""Arguments and exit codes. Each command is imported only when it is chosen."""

import argparse
import importlib
import io
import os
import sys
from pathlib import Path

from firecell._errors import FirecellError, InvalidRequest

_BAD_INPUT, _CANNOT_RUN, _INTERRUPTED = 2, 3, 130

_RUN_EPILOG = """\
examples:
  firecell run notebooks/tour.ipynb
  firecell run analysis.py --upload sales.csv --out report
  firecell run -c '1 + 1' --json

A folder NAME.data beside NAME.ipynb or NAME.py is uploaded too.
With FIRECELL_URL and FIRECELL_TOKEN set, the sandbox runs on that gateway.
Exit codes: 0 every cell ran, 1 a cell failed, 2 bad input, 3 firecell could not do its part."""

_EVAL_EPILOG = """\
examples:
  firecell eval notebooks/ --compare
  firecell eval answers/ --grading checks.py --upload sales.csv
  firecell eval tasks.jsonl --jobs 8 --out results

The same command again resumes: it runs only what has not finished, or has changed.
With FIRECELL_URL and FIRECELL_TOKEN set, the sandboxes run on that gateway.
Exit codes: 0 all passed, 1 some did not, 2 bad input, 3 firecell could not do its part."""


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"firecell {version('firecell')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="firecell", description="Run untrusted notebook cells in sandboxes.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a notebook, a script or some code in a new sandbox",
        epilog=_RUN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = run.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", type=Path, metavar="FILE", help="a .ipynb or .py file")
    source.add_argument("-c", dest="code", help="code to run as one cell")
    run.add_argument(
        "--upload", type=Path, action="append", default=[], metavar="PATH", help="a file or folder to put in the home"
    )
    run.add_argument(
        "--out", type=Path, default="firecell-out", metavar="DIR", help="for pictures and files (default: %(default)s)"
    )
    _add_data(run)
    run.add_argument("--allow", action="append", default=[], metavar="HOST[:PORT]", help="a host that it may reach")
    run.add_argument("--upstream", action="append", default=[], metavar="NAME", help="an upstream that it may call")
    run.add_argument("--json", action="store_true", help="print each cell's Execution as one line of JSON")
    run.add_argument("--timeout", type=float, metavar="SECONDS", help="the limit for each cell (default: 300)")
    run.add_argument("--backend", help="default: FIRECELL_BACKEND, or auto")

    _add_eval(
        commands.add_parser(
            "eval",
            help="run many notebooks, each in a new sandbox, and judge them",
            epilog=_EVAL_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
    )

    serve = commands.add_parser(
        "serve",
        help="serve sandboxes over HTTP",
        epilog="The token is FIRECELL_TOKEN. If that is not set, one is generated and printed.",
    )
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=_port, default=8888, help="0 picks a free one (default: %(default)s)")
    serve.add_argument("--backend", default=os.environ.get("FIRECELL_BACKEND") or "auto", help="default: %(default)s")
    _add_data_dir(serve)
    serve.add_argument("--config", type=Path, metavar="FILE.toml", help="default: FIRECELL_CONFIG")
    serve.add_argument("--pool", type=_count, default=2, metavar="N", help="sandboxes kept ready (default: 2)")
    serve.add_argument(
        "--cull-idle",
        type=_count,
        default=3600,
        metavar="SECONDS",
        help="end Jupyter's kernels that are idle, with no client, for this long (default: 3600; 0: never)",
    )
    serve.add_argument(
        "--on-stop",
        choices=["destroy", "pause", "leave"],
        default="destroy",
        help="what a graceful stop does with running sandboxes (default: %(default)s)",
    )
    serve.add_argument(
        "--snapshot-quota", type=_count, metavar="MIB", help="disk for checkpoints and paused sandboxes (default: any)"
    )
    serve.add_argument(
        "--allow-private",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="a loopback or private address that a sandbox's policy may name",
    )
    serve.add_argument("--trust-output", action="store_true", help="let output run script in Jupyter's page")
    tls = serve.add_mutually_exclusive_group()
    tls.add_argument("--tls-certificate", type=Path, metavar="FILE", help="serve HTTPS with this chain, in PEM")
    tls.add_argument("--no-tls", action="store_true", help="serve plain HTTP, whatever the configuration says")
    serve.add_argument("--tls-key", type=Path, metavar="FILE", help="default: the key is in the certificate's file")
    serve.add_argument("--log-format", choices=["text", "json"], help="default: text")
    serve.add_argument(
        "--log-level", choices=["debug", "info", "warning", "error"], help="default: info; debug can quote users' data"
    )
    _add_key(commands.add_parser("key", help="make, list or revoke tenants' keys on a running gateway"))

    _add_audit(commands.add_parser("audit", help="show what was sent to sandboxes, by whom, and what it did"))
    _add_approval(commands.add_parser("approval", help="see, allow or deny what hooks hold on a running gateway"))

    doctor = commands.add_parser("doctor", help="say which backends are ready, and how to enable the others")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")

    image = commands.add_parser("image", help="build, list or remove the image that microVMs and gVisor run")
    actions = image.add_subparsers(dest="action", required=True)
    build = actions.add_parser("build", help="set up Firecracker or, without KVM, gVisor, with an image and a snapshot")
    build.add_argument("--backend", choices=["firecracker", "gvisor"], help="default: the strongest that can run here")
    build.add_argument("--force", action="store_true", help="build again, with Debian's and PyPI's latest fixes")
    build.add_argument("--install-tools", action="store_true", help="install missing build tools with apt-get")
    build.add_argument("--no-snapshot", action="store_true", help="stop before the snapshot, so that no KVM is needed")
    listing = actions.add_parser("list", help="show the images and the disk that they take")
    remove = actions.add_parser("rm", help="remove an image and its snapshots")
    remove.add_argument("name", nargs="?", metavar="NAME", help="default: default")
    for action in (build, listing, remove):
        _add_data_dir(action)
    _add_kernel(commands.add_parser("kernel", help="install or remove a sandboxed kernel for Jupyter and VS Code"))
    return parser


def _add_key(key: argparse.ArgumentParser) -> None:
    actions = key.add_subparsers(dest="action", required=True)
    create = actions.add_parser("create", help="make a key, and print its token")
    create.add_argument("tenant", metavar="TENANT", help="a name in lower case; a new one makes a new tenant")
    create.add_argument("--name", metavar="TEXT", help="a note of what the key is for")
    create.add_argument("--ttl", type=float, metavar="SECONDS", help="when it expires (default: never)")
    listing = actions.add_parser("list", help="show the keys, without their tokens")
    listing.add_argument("tenant", nargs="?", metavar="TENANT", help="default: all")
    revoke = actions.add_parser("revoke", help="end a key, its open requests and the sandbox tokens that it made")
    revoke.add_argument("id", metavar="ID", help="the key's id")
    for action in (create, listing, revoke):
        action.epilog = "FIRECELL_TOKEN must be the operator's token."
        action.add_argument("--url", help="the gateway (default: FIRECELL_URL)")
        _add_ca_file(action)
        action.add_argument("--json", action="store_true", help="print the outcome as JSON")


def _add_audit(audit: argparse.ArgumentParser) -> None:
    audit.epilog = "With a gateway's address it asks that, with FIRECELL_TOKEN. Otherwise it reads this machine's disk."
    audit.add_argument(
        "sandbox", nargs="?", metavar="SANDBOX", help="the id of one, which may have ended (default: all)"
    )
    audit.add_argument("--after", type=_count, default=0, metavar="N", help="only the entries after number N")
    audit.add_argument("--json", action="store_true", help="print each entry as one line of JSON")
    audit.add_argument("--url", help="the gateway (default: FIRECELL_URL)")
    _add_ca_file(audit)
    _add_data_dir(audit)
    audit.add_argument("--config", type=Path, metavar="FILE.toml", help="for its audit.path (default: FIRECELL_CONFIG)")


def _add_approval(approval: argparse.ArgumentParser) -> None:
    actions = approval.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="show what is waiting")
    show = actions.add_parser("show", help="show the whole code, and any output")
    allow = actions.add_parser("allow", help="let it run, or release its output")
    deny = actions.add_parser("deny", help="refuse it, or withhold its output")
    for action in (show, allow, deny):
        action.add_argument("id", metavar="ID", help="the approval's id")
    for action in (allow, deny):
        action.add_argument("--reason", metavar="TEXT", help="for the audit trail and, with a deny, the submitter")
    for action in (listing, show):
        action.add_argument("--json", action="store_true", help="print each as one line of JSON")
    for action in (listing, show, allow, deny):
        action.epilog = "FIRECELL_TOKEN must be the operator's token."
        action.add_argument("--url", help="the gateway (default: FIRECELL_URL)")
        _add_ca_file(action)


def _add_ca_file(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--ca-file", type=Path, metavar="FILE", help="the authority of a gateway's TLS (default: FIRECELL_CA_FILE)"
    )


def _add_kernel(kernel: argparse.ArgumentParser) -> None:
    actions = kernel.add_subparsers(dest="action", required=True)
    install = actions.add_parser(
        "install",
        help="install a kernelspec, or replace the one of the same name",
        epilog="A gateway's token is taken from FIRECELL_TOKEN, or asked for.",
    )
    add = install.add_argument
    add("--name", default="firecell", help="the kernelspec's name (default: %(default)s)")
    add("--display-name", metavar="TEXT", help="what Jupyter shows")
    add("--url", help="a gateway to run the sandboxes on (default: FIRECELL_URL, or this machine)")
    _add_ca_file(install)
    add("--backend", help="default: FIRECELL_BACKEND, or auto")
    add("--memory-mb", type=_count, metavar="N", help="the memory of each sandbox (default: 2048)")
    _add_data(install)
    add(
        "--offer",
        action="append",
        default=[],
        metavar="PATTERN",
        help="files or folders beside a notebook that its cells may %%upload, besides firecell-in",
    )
    add(
        "--provisioner",
        action=argparse.BooleanOptionalAction,
        help="whether to name firecell's provisioner (default: if Jupyter is installed beside firecell)",
    )
    add("--trust-output", action="store_true", help="let output run script in Jupyter's page")
    remove = actions.add_parser("rm", help="remove a kernelspec and its token")
    remove.add_argument("name", nargs="?", default="firecell", metavar="NAME", help="default: %(default)s")
    for action in (install, remove):
        action.add_argument("--prefix", type=Path, metavar="DIR", help="use DIR/share/jupyter, not the user's folder")
    launch = actions.add_parser("launch", help="what an installed kernelspec runs")
    launch.add_argument("kernelspec", help="its folder")
    launch.add_argument("connection_file")
    launch.add_argument("ignored", nargs=argparse.REMAINDER, help="what a client adds for ipykernel")


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a .ipynb or .py file, a folder, or a .jsonl task list")
    add("-j", "--jobs", type=_jobs, metavar="N", help="notebooks to run at once (default: one for each core)")
    add("--out", type=Path, default="firecell-eval", metavar="DIR", help="for all results (default: %(default)s)")
    add("--fresh", action="store_true", help="also run what an earlier run into DIR finished")
    add("--keep-failed", action="store_true", help="leave the sandbox of a failed notebook to attach to")
    add("--resume-failed", action="store_true", help="keep the state before a failing cell, to go on from next time")
    add("--backend", help="default: FIRECELL_BACKEND, or auto")
    settings = parser.add_argument_group("settings, which a task in a list may also have")
    add = settings.add_argument
    add("--setup", metavar="FILE", help="a .ipynb or .py file to run once; each notebook starts from a copy")
    add("--allow-errors", action="store_true", help="let any cell raise, except a grading cell")
    add("--compare", action="store_true", help="check outputs against those stored in the notebook")
    add("--tolerance", type=float, metavar="X", help="the relative difference allowed in a number (default: 1e-6)")
    add("-p", "--parameter", action="append", default=[], metavar="NAME=VALUE", help="VALUE is JSON, or else text")
    add("--upload", action="append", default=[], metavar="PATH", help="a file or folder to put in the home")
    _add_data(settings)
    add("--grading", metavar="FILE", help="a .ipynb or .py file to run once the notebook has ended")
    add("--grading-upload", action="append", default=[], metavar="PATH", help="a file or folder for the grading only")
    add("--grade-apart", action="store_true", help="grade in a new sandbox, from the notebook's files and outputs")
    add("--timeout", type=float, metavar="SECONDS", help="the limit for each cell (default: 300)")
    add("--notebook-timeout", type=float, metavar="SECONDS", help="the limit for all the cells of a notebook")
    add("--memory-mb", type=_count, metavar="N", help="the memory of each sandbox (default: 2048)")


def _jobs(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 256):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 256")
    return int(text)


def _add_data(command: argparse._ActionsContainer) -> None:
    command.add_argument(
        "--data", action="append", metavar="NAME", help="a data source of the operator's, read-only at /data/NAME"
    )


def _add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir", type=Path, metavar="DIR", help="default: FIRECELL_DATA_DIR, or ~/.local/share/firecell"
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError("ports end at 65535")
    return int(text)


def main() -> int:
    arguments = _parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status: int = importlib.import_module(f"firecell._cli.{arguments.command}").main(arguments)
    except (FirecellError, OSError) as error:
        from firecell._cli.terminal import note

        note(f"firecell: {error}")
        return _BAD_INPUT if isinstance(error, InvalidRequest) else _CANNOT_RUN
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
