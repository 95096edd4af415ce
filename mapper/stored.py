"""The names by which stored things know our code, wherever in the source it lies.

Pickled datasets and stored functions name classes, and fingerprints hash those names. So each such class
is written as `mapper.stored.<name>`, and `_HOMES` is all that a move has to change. The names, and the
attributes of the classes, are part of the format.
"""

import importlib
import sys
from typing import Any, TypeVar

T = TypeVar("T")

_HOMES = [
    # Where they are now, where the first release stored them, and their names.
    ("mapper.api.column", "mapper.dataset.column", "Column"),
    ("mapper.api.dataset", "mapper.dataset.dataset", "Dataset new_dataset"),
    ("mapper.api.loading", "mapper.dataset.loading", "concat load load_splits"),
    ("mapper.api.pool", "mapper.pool", "Pool"),
    ("mapper.config", "mapper.config", "Config"),
    ("mapper.fs.store", "mapper.sources.stamps", "_ObjectStamp"),
    ("mapper.fs.interface", "mapper.sources.stamps", "Stamp"),
    ("mapper.sources.formats.arrow", "mapper.sources.ipc", "ArrowFile ArrowStream"),
    ("mapper.sources.formats.parquet", "mapper.sources.parquet", "ParquetFile"),
    ("mapper.sources.fragments", "mapper.sources.fragments", "FragmentSource"),
    ("mapper.sources.memory", "mapper.sources.memory", "MemorySource _from_stream"),
    ("mapper.sources.packed", "mapper.sources.packed", "PackedFile"),
    ("mapper.sources.shards", "mapper.sources.shards", "RemoteShard Shard"),
    ("mapper.sources.views.columns", "mapper.sources.views", "Cast Described Projection"),
    ("mapper.sources.views.joined", "mapper.sources.joined", "Joined"),
    ("mapper.sources.views.rows", "mapper.sources.views", "Selection"),
    (
        "mapper_workers.stored",
        "mapper.workers.shipping.unpack",
        "cached_function cached_property dispatcher fill_cell fill_dispatcher fill_function fill_module "
        "installed_module module_attribute new_cell new_function users_module",
    ),
]
_LATER_HOMES = {
    "mapper.api.mixing": "mix",
    "mapper.api.splits": "Splits",
    "mapper.corpus.keys": "hash_rows minhash",
    "mapper.corpus.packing": "count_tokens pack pack_whole",
    "mapper.corpus.parquet": "write_parquet",
    "mapper.dropin.patch": "patch_datasets unpatch_datasets",
    "mapper.sources.formats.parquet": "MicrosecondParquetFile",
    "mapper.sources.formats.npy": "NpyFile",
    "mapper.sources.index": "Index",
    "mapper.sources.mapped": "MappedRows",
    "mapper.sources.memory": "Kept",
    "mapper.sources.shards": "Layer RemoteLayer",
    "mapper.sources.views.added": "Extended",
    "mapper.sources.views.beside": "Beside",
    "mapper.sources.views.columns": "FeatureCast Restored",
    "mapper.sources.views.rows": "Picked",
    "mapper.values.features": "Audio ClassLabel Image Json new_class_label new_feature",
}
_HOMES += [(now, __name__, names) for now, names in _LATER_HOMES.items()]
_MODULES = {name: now for now, _, names in _HOMES for name in names.split()}
HASHED_AS = {name: (first, name) for _, first, names in _HOMES for name in names.split()}
"""Fingerprints go on using the first names, so that stored jobs are still found."""
HASHED_AS["new_dataset"] = HASHED_AS["Dataset"]


def stored(definition: T) -> T:
    """Have pickles name this class or function through this module. It needs an entry in `_HOMES`."""
    definition.__module__ = __name__
    return definition


def definition_of(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"nothing is stored under the name {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


__getattr__ = definition_of


def stand_in_for_old_modules() -> None:
    """Pickle imports the module that it finds named, and its parents. This one answers for those that are gone."""
    for _, first, _ in _HOMES:
        while first != __name__ and not any(f"{now}.".startswith(f"{first}.") for now in _MODULES.values()):
            sys.modules[first] = sys.modules[__name__]
            first = first.rpartition(".")[0]
