"""The `loopgrad` command."""

import argparse
from collections.abc import Sequence

from loopgrad import doctor


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(prog="loopgrad", description="Measure and check loopgrad.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the installation on every device")
    about = "time forward plus backward beside plain torch"
    commands.add_parser("bench", help=about, add_help=False)  # It parses its own arguments.
    options, rest = parser.parse_known_args(argv)
    if options.command == "bench":
        from loopgrad.bench import command  # It takes seconds to import.

        return command.main(rest)
    parser.parse_args(argv)  # The doctor takes no arguments.
    return 0 if doctor.examine() else 1
