"""The `mapper` command. It exits with 0 when all is well, 1 when not, and 2 for a wrong call."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import MapperError, OptionError
from ..messages import printable


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _location(text: str) -> object:
    from ..fs.paths import absolute, parse_path

    return absolute(parse_path(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mapper", description="Look at, check and resume arrow-mapper jobs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        group: argparse._SubParsersAction[argparse.ArgumentParser],
        name: str,
        handler: str,
        summary: str,
        *,
        takes_path: bool = True,
        reports: bool = True,
    ) -> argparse.ArgumentParser:
        command = group.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        if takes_path:
            command.add_argument("path", metavar="PATH", help="a folder, or its address in a store")
        if reports:
            command.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
        return command

    add(
        commands,
        "demo",
        "demo.demo",
        "map over the standard library's source",
        takes_path=False,
        reports=False,
    )
    add(commands, "status", "jobs.status", "rows done, failed and left in a job's folder")
    add(commands, "show", "jobs.show", "a dataset's schema and first rows")
    add(commands, "verify", "jobs.verify", "check every byte of a result against its checksums")
    add(commands, "resume", "jobs.resume", "finish a job by running its stored function", reports=False)
    cache = commands.add_parser("cache", help="list or clean the cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    listing = add(cache, "list", "cache.list_entries", "what the cache holds", takes_path=False)
    cleaning = add(cache, "clean", "cache.clean", "delete finished results from the cache", takes_path=False)
    cleaning.add_argument(
        "--all", action="store_true", dest="everything", help="unfinished jobs too, unless running"
    )
    for command in (listing, cleaning):
        command.add_argument("--cache-dir", type=_path, help="instead of the configured one")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    module, name = options.pop("handler").split(".")
    try:
        if "path" in options:  # Not by argparse, whose error would repeat a password in it.
            options["path"] = _location(options["path"])
        # Imported only now, so that --help is instant.
        is_well = getattr(importlib.import_module(f".{module}", __name__), name)(**options)
        sys.stdout.flush()
    except MapperError as error:
        print("mapper:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0 if is_well else 1
