"""The `xpuray` command."""

import argparse
import difflib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from xpuray.commands import bench, doctor, selftest, serve, status
from xpuray_worker.config import ConfigError

# A command's module imports Ray and torch only inside `run`, so that `--help` and mistakes answer at once.
COMMANDS = {"serve": serve, "status": status, "doctor": doctor, "bench": bench, "selftest": selftest}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        exit_status: int = COMMANDS[arguments.command].run(arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return exit_status


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("xpuray", description="An LLM server for workstations with several Intel GPUs.")
    parser.add_argument("--version", action="version", version=f"xpuray {version('xpuray')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
    if unknown:
        raise ConfigError(_explain_unknown(unknown, commands.choices[arguments.command]))
    return arguments


def _with_dashes(word: str) -> str:
    """Like vLLM, takes --max_model_len for --max-model-len."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _explain_unknown(words: list[str], parser: argparse.ArgumentParser) -> str:
    name = next((word.partition("=")[0] for word in words if word.startswith("-")), None)
    if name is None:
        return f"Unexpected argument {words[0]!r}. See `{parser.prog} --help`."
    known = [option for action in parser._actions for option in action.option_strings]
    return f"There is no flag {name}. Did you mean {difflib.get_close_matches(name, known, n=1, cutoff=0)[0]}?"
