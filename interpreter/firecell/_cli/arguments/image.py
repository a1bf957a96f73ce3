import argparse

from firecell._cli.arguments import add_actions, add_data_dir, explain


def declare(parser: argparse.ArgumentParser) -> None:
    build, listing, remove = add_actions(
        parser,
        build="set up Firecracker or, without KVM, gVisor, with an image and a snapshot",
        list="show the images and the disk that they take",
        rm="remove an image and its snapshots",
    )
    add = build.add_argument
    add("--backend", choices=["firecracker", "gvisor"], help="default: the strongest that can run here")
    add("--force", action="store_true", help="build again, with Debian's and PyPI's latest fixes")
    add("--install-tools", action="store_true", help="install missing build tools with apt-get")
    add("--no-snapshot", action="store_true", help="stop before the snapshot, so that no KVM is needed")
    remove.add_argument("name", nargs="?", metavar="NAME", help="default: default")
    for action in (build, listing, remove):
        add_data_dir(action)
    explain(build, "firecell image build --install-tools", "firecell image build --backend gvisor", json=None)
    explain(listing, "firecell image list", json=None)
    explain(remove, "firecell image rm", json=None)
