"""Run a call of `datasets` as a job: in the cache, or in a folder that goes once the rows are handed over."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from .. import datasets_private
from ..api.exports import to_arrow
from ..api.methods import shared_pool
from ..compute.manner import Manner
from ..config import Config
from ..errors import MapperError, Unmatched
from ..fs.interface import AnyPath
from ..plan.cache import folder_for
from ..plan.held import finished_result
from ..plan.request import Request, requests_for
from ..results import upkeep
from ..results.converted import converted_path
from ..results.documents import Manifest
from ..results.layout import Layout
from ..results.segments import digest_of
from ..sources.huggingface import stored_rows
from ..sources.results import result_source
from ..sources.source import Source
from ..sources.views.rows import Selection
from ..values.facts import Facts
from ..values.formats import NO_OPTIONS
from ..values.their_rules import DRAWS, DREW, NOTHING, TheirRules, shape_of
from .arguments import TheirCall


class TheirJob(NamedTuple):
    source: Source
    manifest: Manifest
    facts: Facts
    rules: TheirRules
    manner: Manner
    cache_dir: Path
    files: list[Path]
    """To be added to: the files that are made of it in the cache, which last no longer than it may."""

    @property
    def identity(self) -> str:
        return self.manifest.job.identity

    @property
    def fingerprint(self) -> str:
        """A function that reads files or variables may give other rows under the same identity."""
        reads = (
            any(one.reads or one.variables for one in self.manifest.computed) or self.manifest.job.basis.named
        )
        return digest_of([self.identity, self.manifest.id if reads else None])[:16]


@contextlib.contextmanager
def finished_job(call: TheirCall) -> Iterator[TheirJob]:
    """Rows that have been mapped stay readable afterwards, even if their files have gone."""
    settings: dict[str, Any] = {} if datasets.is_progress_bar_enabled() else {"progress": False}
    config = Config(**settings, **({} if call.num_proc is None else {"workers": call.num_proc}))
    pool, manner, files = shared_pool(config), _manner_of(call), list[Path]()
    # Under a name that `mapper cache clean` knows, should this process be killed.
    scratch = None if call.is_cached else converted_path(config.cache_dir, uuid.uuid4().hex).parent
    with contextlib.ExitStack() as clean_up:

        def discard(root: AnyPath) -> None:
            clean_up.callback(upkeep.remove_folder, Layout(root))
            clean_up.callback(atexit.register, _remove_folders, files, os.getpid())

        if scratch:
            discard(scratch)
        request = _request_for(call, manner, pool.config, scratch)
        root, manifest, _ = pool._publish(request)
        facts = functools.reduce(Facts.merge, (Facts.unpack(one.facts) for one in manifest.computed), Facts())
        source = result_source(root, manifest, config, prefers_layers=True)
        if DREW in facts.forms and request.plan.stands_for_caller:
            raise Unmatched(DRAWS)
        if scratch and datasets.is_caching_enabled() and call.cache_file_name is None:
            _forget_if_other(Layout(folder_for(request, config.cache_dir)), source, config)
        rules = request.plan.rules(request.source.schema)
        assert isinstance(rules, TheirRules)
        yield TheirJob(source, manifest, facts, rules, manner, config.cache_dir, files)
        # `datasets` would run such a call anew: for its side effects, other random numbers, or files that are gone.
        is_random = DREW in facts.forms and call.stays_in_memory
        if not scratch and (shape_of(facts) == NOTHING or is_random or call.cache_file_name is not None):
            discard(root)


def _remove_folders(files: list[Path], owner_pid: int) -> None:
    for file in files if os.getpid() == owner_pid else ():
        upkeep.remove_folder(Layout(file.parent))


def _manner_of(call: TheirCall) -> Manner:
    features, options = call.dataset.features, call.writer_options
    writer = datasets_private.inferring_writer(io.BytesIO(), features, call.writer_batch_size, options)
    return Manner(
        release=datasets.__version__,
        features=features.to_dict(),
        declared=None if call.features is None else call.features.to_dict(),
        format=call.dataset.format["type"],
        first_batch_rows=call.batch_size if call.batched else writer.writer_batch_size,
        tries_old_types=call.try_original_type or not call.batched,
        writer_options=options,
    )


def _request_for(call: TheirCall, manner: Manner, config: Config, output: Path | None) -> Request:
    dataset, source = call.dataset, stored_rows(call.dataset)
    if call.batched and call.drop_last_batch and (left_over := source.rows % call.batch_size):
        source = Selection(source, range(source.rows - left_over))
    keywords = dataset.format["format_kwargs"]
    options: dict[str, Any] = {
        "batched": call.batched,
        "batch_size": call.batch_size if call.batched else "auto",
        "input_columns": call.input_columns,
        "remove_columns": call.remove_columns or None,
        "with_indices": call.with_indices,
        "with_rank": call.with_rank,
        "fn_kwargs": call.fn_kwargs,
        # They may hold a transform, which must be shipped and hashed as the function is.
        "setup": functools.partial(dict, **keywords) if keywords else None,
        "version": None if call.stays_in_memory else call.new_fingerprint,
        "output": output,
        "reuse": False,
        "desc": call.desc,
    }
    if inspect.iscoroutinefunction(call.function):
        options["concurrency"] = datasets_private.calls_in_flight() * call.parts
    # Columns that need row numbers would be copied later, and by one process.
    is_layered = output is None and datasets_private.indices_of(dataset) is None
    inputs: Any = {None: (source, "python", NO_OPTIONS)}
    [request] = requests_for(
        "map",
        call.function,
        lambda: inputs,
        options,
        config,
        as_datasets=manner.to_json(),
        is_layered=is_layered,
        stands_for_caller=call.parts == 1,
    )
    return request


def _forget_if_other(layout: Layout, rows: Source, config: Config) -> None:
    """What the cache has of the same call is stale, unless it is these very rows."""
    with contextlib.suppress(MapperError):
        manifest = finished_result(layout)
        old = manifest and result_source(layout.root, manifest, config, prefers_layers=True)
        if old and to_arrow(old).equals(to_arrow(rows)):
            return
    if layout.root.exists():
        upkeep.remove_folder(layout)
