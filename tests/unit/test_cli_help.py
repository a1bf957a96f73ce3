"""Rules for every command, also one that is added later."""

import re
import shlex

import pytest

from firecell._cli.main import _parser
from support import leaves

# Each of these serves for as long as it runs.
PRINT_NO_DATA = {"serve", "mcp", "kernel launch"}


@pytest.fixture(params=leaves(_parser()), ids=lambda parser: parser.prog)
def command(request):
    return request.param


def section(command, title):
    found = re.search(rf"^{title}:\n((?:  .*\n)+)", command.format_help(), re.MULTILINE)
    assert found, f"the help has no {title}: call finish_help() of firecell._cli.arguments"
    return [line.strip() for line in found[1].splitlines()]


def test_help_has_examples_that_the_command_accepts(command):
    for example in section(command, "examples"):
        words = shlex.split(example[example.index(command.prog) :], comments=True)
        _parser().parse_args(words[1:])


def test_help_says_what_the_command_and_each_argument_is(command):
    assert command.description
    assert [action.dest for action in command._actions if not action.help] == []


def test_help_has_the_exit_codes_that_all_commands_share(command):
    assert {"0", "2", "3"} <= {line.split()[0] for line in section(command, "exit codes")}


def test_a_command_that_prints_data_has_json(command):
    assert "--json" in command._option_string_actions or command.prog.removeprefix("firecell ") in PRINT_NO_DATA
