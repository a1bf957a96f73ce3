import argparse
from pathlib import Path

from firecell._cli.arguments import (
    add_actions,
    add_backend,
    add_data,
    add_gateway,
    add_image,
    add_root,
    count,
    finish_help,
)


def declare(parser: argparse.ArgumentParser) -> None:
    install, remove, launch = add_actions(
        parser,
        install="install a kernelspec, or replace the one of the same name",
        rm="remove a kernelspec and its token",
        launch="what an installed kernelspec runs",
    )
    add = install.add_argument
    add("--name", default="firecell", help="the kernelspec's name (default: %(default)s)")
    add("--display-name", metavar="TEXT", help="what Jupyter shows")
    add_gateway(install, "FIRECELL_URL, or this machine")
    add_backend(install)
    add("--memory-mb", type=count, metavar="N", help="the memory of each sandbox (default: 2048)")
    add_image(install)
    add_root(install)
    add_data(install)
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
    remove.add_argument("name", nargs="?", default="firecell", metavar="NAME", help="default: %(default)s")
    for action in (install, remove):
        action.add_argument("--prefix", type=Path, metavar="DIR", help="use DIR/share/jupyter, not the user's folder")
    launch.add_argument("kernelspec", help="its folder")
    launch.add_argument("connection_file", help="the one that Jupyter wrote")
    launch.add_argument("ignored", nargs=argparse.REMAINDER, help="what a client adds for ipykernel")
    finish_help(
        install,
        "firecell kernel install",
        "firecell kernel install --name team --url https://cells.example.com --offer '*.csv'",
        json="what was installed as JSON",
        notes="A gateway's token is taken from FIRECELL_TOKEN, or asked for.",
    )
    finish_help(remove, "firecell kernel rm team", json="the outcome as JSON")
    finish_help(launch, "firecell kernel launch ~/.local/share/jupyter/kernels/firecell kernel-1.json", json=None)
