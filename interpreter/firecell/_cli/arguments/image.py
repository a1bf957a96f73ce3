import argparse

from firecell._cli.arguments import add_actions, add_data_dir, finish_help


def declare(parser: argparse.ArgumentParser) -> None:
    build, listing, remove = add_actions(
        parser,
        build="build a recipe's image; without one, set up Firecracker or, without KVM, gVisor, with the default",
        list="show the images and the disk that they take",
        rm="remove an image and its warm snapshots",
    )
    add = build.add_argument
    add("recipe", nargs="?", metavar="RECIPE", help="a .toml file, polyglot, browser, or the name of a built image")
    add("--name", help="the image's name (default: the recipe's)")
    add(
        "--backend",
        choices=["firecracker", "gvisor", "process"],
        help="default: the one that is set up; else process for a recipe, and the strongest that can run for none",
    )
    add("--force", action="store_true", help="build again, with Debian's and PyPI's latest fixes")
    add("--install-tools", action="store_true", help="install missing build tools with apt-get")
    add("--no-snapshot", action="store_true", help="stop before the snapshot and self-test, so that no KVM is needed")
    remove.add_argument("name", nargs="?", metavar="NAME", help="default: default")
    for action in (build, listing, remove):
        add_data_dir(action)
    finish_help(
        build,
        "firecell image build --install-tools",
        "firecell image build polyglot",
        "firecell image build geo.toml --backend gvisor",
        json="the image as JSON",
        notes="It needs root. A step is repeated only if it, or one before it, has changed.",
    )
    finish_help(listing, "firecell image list", json="the images as JSON")
    finish_help(remove, "firecell image rm polyglot", json="the outcome as JSON")
