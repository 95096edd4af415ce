"""The `mapper` command. It exits with 0 when all is well, 1 when not, and 2 for a wrong call."""

import argparse
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import MapperError, OptionError
from ..fs.paths import absolute, parse_path
from ..messages import printable

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([a-z]+)", text)) or found[2] not in _SECONDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an age. Give a number and s, m, h, d or w, such as 7d"
        )
    return float(found[1]) * _SECONDS[found[2]]


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with contextlib.suppress(ValueError):
        size = TypeAdapter(ByteSize).validate_python(text)
        # A bare 100 is likelier to lack its unit than to mean bytes, and would delete everything.
        if re.fullmatch(r"0|[\d.]+ ?[a-zA-Z]+", text):
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give a number and a unit, such as 100GB")


_COMMANDS = {
    # The handler, the summary, and what it takes.
    "demo": ("demo.demo", "edit and rerun a pipeline over the standard library's source", ""),
    "run": (
        "run.run",
        "run a script with the map and filter of `datasets` on a pool",
        "--all-calls -m program",
    ),
    "status": ("jobs.status", "rows done, failed and left in a job's folder", "path --json --watch"),
    "show": ("jobs.show", "the schema and first rows of a dataset or a job", "path --json"),
    "verify": ("jobs.verify", "check every byte of a result against its checksums", "path --json"),
    "history": ("jobs.history", "the steps that made a result", "path --json"),
    "resume": ("jobs.resume", "finish a job by running its stored function", "path"),
    "cache": ("", "list or clean the cache", ""),
    "cache list": ("cache.list_entries", "what the cache holds", "--json --cache-dir"),
    "cache clean": (
        "cache.clean",
        "delete finished results from the cache",
        "--json --all --older-than --keep-under --dry-run --cache-dir",
    ),
}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "path": {"metavar": "PATH", "help": "a folder, or its address in a store"},
    "program": {"nargs": argparse.REMAINDER, "metavar": "SCRIPT ARGS", "help": "as `python` takes them"},
    "-m": {"action": "store_true", "dest": "is_module", "help": "SCRIPT is the name of a module"},
    "--all-calls": {"action": "store_true", "help": "also the calls that do not pass num_proc"},
    "--json": {"action": "store_true", "dest": "as_json", "help": "print JSON"},
    "--watch": {"action": "store_true", "help": "follow a running job until it ends"},
    "--all": {"action": "store_true", "dest": "everything", "help": "unfinished jobs too, unless running"},
    "--older-than": {
        "type": _seconds,
        "metavar": "AGE",
        "help": "only what has not been used for so long: 7d",
    },
    "--keep-under": {
        "type": _bytes,
        "metavar": "SIZE",
        "help": "only down to this size, least recently used first: 100GB",
    },
    "--dry-run": {"action": "store_true", "help": "show what would go, and delete nothing"},
    "--cache-dir": {
        "type": lambda text: Path(os.path.abspath(os.path.expanduser(text))),
        "help": "instead of the configured one",
    },
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mapper",
        description="Run `datasets` scripts on arrow-mapper; look at, check and resume its jobs.",
    )
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for words, (handler, summary, arguments) in _COMMANDS.items():
        group, _, name = words.rpartition(" ")
        command = groups[group].add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        for argument in arguments.split():
            command.add_argument(argument, **_ARGUMENTS[argument])
        if not handler:
            groups[name] = command.add_subparsers(required=True, metavar="ACTION")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    module, name = options.pop("handler").split(".")
    if name == "run":  # The script's errors and signals are its own.
        return int(importlib.import_module(f".{module}", __name__).run(**options))
    try:
        if "path" in options:  # Not by argparse, whose error would repeat a password in it.
            options["path"] = absolute(parse_path(options["path"]))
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
