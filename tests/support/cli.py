"""The commands that the command line has."""

import argparse


def leaves(parser):
    """Return the parser of each command that has no subcommands."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return [leaf for group in groups for child in group.choices.values() for leaf in leaves(child)] or [parser]
