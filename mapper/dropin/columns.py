"""Make a finished job's rows a table of `datasets`. Columns on which its steps did not agree go through that writer."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from typing import Any, BinaryIO

import datasets
import pyarrow as pa

from .. import datasets_private
from ..api.mapped_export import export_rows
from ..compute.keys import only
from ..compute.manner import features_from
from ..errors import MapperError, Unmatched
from ..results.converted import converted_path, make_once
from ..sources.mapped import open_stream
from ..sources.source import Source
from ..sources.streams import write_stream
from ..sources.views.beside import set_beside
from ..sources.views.columns import cast
from ..values.facts import TYPED
from ..values.pickled import PICKLED_TYPE, unpickled
from ..values.their_rules import NOTHING, NULL_FEATURE, PICKLED, shape_of
from .arguments import TheirCall
from .jobs import TheirJob


def rows_of(call: TheirCall, job: TheirJob) -> tuple[Any, Any] | None:
    """The features and the table. None if the function returns nothing."""
    if (shape := shape_of(job.facts)) == NOTHING:
        return None
    if shape is None:
        features = call.dataset.features if call.features is None else call.features
        return features, datasets_private.table_in_memory(features.arrow_schema.empty_table())
    found, rewritten = {}, {}
    for name in job.source.schema.names:
        feature = job.rules.feature_of(name, job.facts.fields[name].forms)
        if feature != PICKLED:
            found[name] = features_from({name: feature})[name]
        if feature == PICKLED or not _is_settled(call, job, name, feature):
            column = _through_writer(call, job, name)
            written = datasets.Features.from_arrow_schema(column.schema)[name]
            # After a first batch of None, any feature but the old one is the one that the shards have.
            if feature == PICKLED or written == call.dataset.features.get(name):
                found[name], rewritten[name] = written, column
    features = datasets.Features({name: found[name] for name in call.features or found})
    source, schema = job.source, features.arrow_schema
    if rewritten:
        source = only(source, [name for name in found if name not in rewritten])
    if call.stays_in_memory or call.cache_file_name is not None:
        whole = cast(set_beside([source, *rewritten.values()]), schema)
        return features, datasets_private.table_in_memory(
            pa.Table.from_batches(whole.batches(0, whole.rows), schema)
        )
    export = export_rows(source, schema, job.cache_dir, list(rewritten.values()))
    job.files.append(export.path)
    return features, export.table


def _is_settled(call: TheirCall, job: TheirJob, name: str, feature: Any) -> bool:
    """Whether the first batch has shown all of the feature, and not only None where later ones have values."""
    facts, manner = job.facts.fields[name], job.manner
    if facts.opening is None:
        return True
    end = manner.first_batch_rows + facts.opening[0] * call.batched
    first = {form: row for form, row in facts.forms.items() if row < end}
    shown = job.rules.feature_of(name, first) if first else NULL_FEATURE
    if any(form.origin == TYPED for form in first):
        if shown != feature:
            raise Unmatched(f"the first rows of column {name!r} have None in place of a type")
        return True
    if shown == NULL_FEATURE and manner.tries_old_types:
        shown = manner.features.get(name, shown)
    return bool(shown == feature)


def _through_writer(call: TheirCall, job: TheirJob, name: str) -> Source:
    column, manner = only(job.source, [name]), job.manner
    opening = job.facts.fields[name].opening
    first_rows = opening[1] if opening and call.batched else manner.first_batch_rows

    def write_part(file: BinaryIO, rows: range) -> None:
        writer = datasets_private.inferring_writer(file, call.dataset.features, None, manner.writer_options)
        edges = [rows.start, *rows[first_rows :: manner.first_batch_rows], rows.stop]
        for start, stop in itertools.pairwise(edges):
            values = [one for batch in column.batches(start, stop) for one in _values(batch[name])]
            writer.write_batch({name: values}, try_original_type=manner.tries_old_types)
        writer.finalize(close_stream=False)

    def write_in_parts(file: BinaryIO) -> None:
        """Each of its processes has a first batch of its own, so a call may work only with `num_proc`."""
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            parts = []
            for rank, rows in enumerate(filter(None, call.parts_of(column.rows))):
                with open(part := f"{folder}/{rank}", "wb") as own:
                    write_part(own, rows)
                parts.append(datasets.Dataset.from_file(part))
            joined = datasets.concatenate_datasets(parts)
            write_stream(file, joined.features.arrow_schema, joined.data.to_batches())

    job.files.append(path := converted_path(job.cache_dir, ["column", job.manifest.id, name]))
    try:
        make_once(path, lambda file: write_part(file, range(column.rows)))
    except Exception as error:
        if isinstance(error, MapperError):
            raise
        with contextlib.suppress(Exception):
            make_once(path, write_in_parts)
        if not path.exists():
            raise noted(error, f"It happened in column {name!r}, whose first rows chose its type.") from None
    return open_stream(str(path))


def _values(array: pa.Array) -> list[Any]:
    return unpickled(array) if array.type == PICKLED_TYPE else list(array.to_pylist())


def noted(error: BaseException, note: str) -> BaseException:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]  # Python 3.10 has no `add_note`.
    return error
