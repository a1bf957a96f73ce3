"""`firecell image build|list|rm`."""

import argparse
import sys

from firecell._cli import image_building, image_listing
from firecell._errors import BackendUnavailable
from firecell._util.data_dir import data_dir


def main(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise BackendUnavailable("images are built and run on Linux")
    actions = {"build": image_building.build, "list": image_listing.show, "rm": image_listing.remove}
    actions[arguments.action](arguments, data_dir(arguments.data_dir))
    return 0
