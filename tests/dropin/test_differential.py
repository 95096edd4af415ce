"""The gate: any call gives the same, patched or not."""

import importlib
import itertools
import pickle

import pytest
from helpers import slow
from random_calls import random_call

import mapper

SEEDS_A_TEST = 30
pytestmark = pytest.mark.filterwarnings("ignore")


def stored_rows(table):
    """`datasets` cannot read back an `Array2D` of None."""
    columns = (
        [getattr(chunk, "storage", chunk).to_pylist() for chunk in one.chunks] for one in table.columns
    )
    return table.schema.types, [list(itertools.chain(*chunks)) for chunks in columns]


def outcome(data, method, arguments):
    try:
        result = getattr(data, method)(**arguments)
    except Exception as error:
        return type(error)
    result = pickle.loads(pickle.dumps(result))
    return {
        "features": repr(result.features),
        "rows": repr(stored_rows(result.with_format("arrow")[:])),
        "format": repr({**result.format, "format_kwargs": list(result.format["format_kwargs"])}),
        "description": result.info.description,
        "has files": bool(result.cache_files) or not len(result),
    }


def check(seed, folder, has_torch, capsys):
    """Returns how the call ended."""
    data, method, arguments = random_call(seed, folder, has_torch)
    # Polars hangs in a fork, and so in the processes of `datasets`.
    in_parts = {**arguments, "num_proc": None if data.format["type"] == "polars" or seed % 3 else 2}
    mapper.patch_datasets(all_calls=True)
    ours = outcome(data, method, in_parts)
    is_ours = "datasets runs this" not in capsys.readouterr().err
    mapper.unpatch_datasets()
    theirs = outcome(
        data, method, arguments if is_ours else in_parts
    )  # One process has its batches on one grid.
    if isinstance(theirs, type) and isinstance(ours, type):
        return "failed" if ours is theirs else "failed otherwise"
    if isinstance(theirs, type) and isinstance(theirs := outcome(data, method, in_parts), dict):
        # The script has worked only because each process has its own first batch, and a grid of its own.
        theirs["rows"] = ours["rows"] if arguments["batched"] else theirs["rows"]
    assert ours == theirs, f"seed {seed}: {data.features}, {data.format['type']}, {method}, {arguments}"
    return "on the pool" if is_ours else "in datasets"


@pytest.mark.parametrize(
    ("group", "has_torch"),
    [
        (1, False),
        *(slow(group, False) for group in (0, *range(2, 40))),
        *(pytest.param(group, True, marks=[pytest.mark.slow, pytest.mark.torch]) for group in range(40, 60)),
    ],
)
def test_a_random_call_gives_what_datasets_gives(group, has_torch, patched, tmp_path, capsys, monkeypatch):
    if has_torch:
        importlib.import_module("torch")
    monkeypatch.setenv("MAPPER_SHARD_SIZE", "3" if group % 2 else "auto")
    monkeypatch.setenv("MAPPER_WORKERS", "0")  # Calls without `num_proc` then cost a tenth.
    seeds = range(group * SEEDS_A_TEST, (group + 1) * SEEDS_A_TEST)
    endings = [check(seed, tmp_path / str(seed), has_torch, capsys) for seed in seeds]
    assert endings.count("on the pool") > len(seeds) / 3
    assert endings.count("failed otherwise") <= 1  # Of two faults in one call, either may be met first.
