"""The corpus workloads: seeded inputs, what each engine does with them, and the check of its result.

An engine is a generator. It imports what it needs, and yields; does the timed work, and yields; then yields its result.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import mapper

from .engines.common import WORKERS, sync, write_batches

FILES = 10
NEAR, FOUND_ABOVE, NEVER_BELOW, MIN_RECALL = 0.8, 0.9, 0.5, 0.99
FAMILY_SHARE, VOCABULARY = 0.25, 50_000
LENGTH, MEAN_TOKENS, TOKENS_A_BATCH = 2048, 400, 1 << 20


def _parquet_files(folder):
    return sorted(map(str, folder.glob("input/*.parquet")))


def _write_parquet(tables, folder):
    (folder / "input").mkdir()
    for number, table in enumerate(tables):
        pq.write_table(table, folder / f"input/{number:03}.parquet", row_group_size=1 << 17)
    sync(list((folder / "input").iterdir()))


def _words():
    random = np.random.default_rng(0)
    letters = random.integers(ord("a"), ord("z") + 1, (VOCABULARY, 8), np.uint8)
    return pa.array(
        [
            bytes(word[:size]).decode()
            for word, size in zip(letters, random.integers(4, 9, VOCABULARY), strict=True)
        ]
    )


def _texts(words, numbers, lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words.take(numbers)), " ")


def write_texts(folder, rows):
    """A text of 12 words follows from its group. About one row in five repeats an earlier one."""
    words, groups = _words(), np.random.default_rng(1).integers(0, 2 * rows, rows, np.uint64)
    factors = np.random.PCG64(2).random_raw(12) | np.uint64(1)

    def table(start):
        own = (
            groups[start : start + rows // FILES] if rows < FILES << 20 else groups[start : start + (1 << 20)]
        )
        numbers = (own[:, None] * factors >> np.uint64(32)) % np.uint64(VOCABULARY)
        return pa.table(
            {
                "id": np.arange(start, start + len(own)),
                "text": _texts(words, numbers.reshape(-1), np.full(len(own), 12)),
            }
        )

    _write_parquet(map(table, range(0, rows, rows // FILES if rows < FILES << 20 else 1 << 20)), folder)
    np.save(folder / "expected.npy", np.sort(np.unique(groups, return_index=True)[1]))


def check_texts(folder, ids):
    return (
        "" if np.array_equal(ids, np.load(folder / "expected.npy")) else "other rows than the first of each"
    )


def _ids(dataset):
    return dataset.select_columns("id").to_arrow()["id"].to_numpy()


def dedup_ours(folder, output, near=None, saves=False):
    pool = mapper.Pool
    yield
    with pool(workers=WORKERS, cache_dir=output / "cache") as running:
        kept = running.dedup(mapper.load(folder / "input"), "text", near)
    kept = kept.save(output / "saved") if saves else kept
    yield
    yield _ids(kept)


def dedup_polars(folder, output, saves=False):
    import polars as pl

    yield
    rows = pl.scan_parquet(_parquet_files(folder)).unique("text", keep="first", maintain_order=True)
    (rows if saves else rows.select("id")).sink_ipc(path := output / "kept.arrow")
    sync([path])
    yield
    yield pl.read_ipc(path, columns=["id"])["id"].to_numpy()


def dedup_duckdb(folder, output, saves=False):
    import duckdb

    yield
    settings = {"threads": WORKERS, "temp_directory": str(output / "spilled"), "memory_limit": "12GB"}
    query = f"select min(id) as id {', text' * saves} from read_parquet($files) group by text order by id"
    rows = duckdb.connect(config=settings).sql(query, params={"files": _parquet_files(folder)})
    rows.write_parquet(str(path := output / "kept.parquet"), compression="uncompressed")
    sync([path])
    yield
    yield pq.read_table(path, columns=["id"])["id"].to_numpy()


def _grams(words):
    return set(zip(*(words[start:] for start in range(5)), strict=False))


def write_documents(folder, rows):
    """Of 100 to 500 words. A quarter are copies of an earlier one, with up to a tenth of its words changed."""
    words, random, pairs = _words(), np.random.default_rng(1), []
    documents = [random.integers(0, VOCABULARY, size, np.uint16) for size in random.integers(100, 500, rows)]
    for one, other in np.sort(random.permutation(rows)[: int(rows * FAMILY_SHARE) * 2].reshape(-1, 2)):
        documents[other] = copy = documents[one].copy()
        changed = random.random(len(copy)) < random.random() ** 3 / 10
        copy[changed] = random.integers(0, VOCABULARY, changed.sum())
        old, new = _grams(documents[one].tolist()), _grams(copy.tolist())
        pairs.append((other, len(old & new) / len(old | new)))

    def table(ids):
        own = [documents[number] for number in ids]
        return pa.table({"id": ids, "text": _texts(words, np.concatenate(own), list(map(len, own)))})

    _write_parquet(map(table, np.array_split(np.arange(rows), FILES)), folder)
    similarity = np.zeros(rows)
    similarity[[row for row, _ in pairs]] = [value for _, value in pairs]
    np.save(folder / "expected.npy", similarity)


def judge_documents(folder, ids):
    """The share found of the copies that must be, and how many rows went that must not."""
    similarity = np.load(folder / "expected.npy")
    is_gone = np.ones(len(similarity), bool)
    is_gone[ids] = False
    return is_gone[similarity > FOUND_ABOVE].mean(), int(is_gone[similarity < NEVER_BELOW].sum())


def dedup_datasketch(folder, output):
    from datasketch import MinHash, MinHashLSH

    yield
    index, kept = MinHashLSH(threshold=NEAR, num_perm=128), []
    batches = (batch for path in _parquet_files(folder) for batch in pq.ParquetFile(path).iter_batches(1000))
    texts = (text for batch in batches for text in batch["text"].to_pylist())
    grams = ([" ".join(gram).encode() for gram in _grams(text.split())] for text in texts)
    for row, sketch in enumerate(MinHash.generator(grams, num_perm=128)):
        if not index.query(sketch):
            index.insert(row, sketch)
            kept.append(row)
    np.save(path := output / "kept.npy", kept)
    sync([path])
    yield
    yield np.load(path)


def write_tokens(folder, tokens):
    """Documents of 1 to 2,048 tokens, most of them short."""
    random, totals = np.random.default_rng(1), np.zeros(2, np.int64)

    def batch(_):
        lengths = random.geometric(1 / MEAN_TOKENS, TOKENS_A_BATCH // MEAN_TOKENS).clip(max=LENGTH)
        ids = random.integers(0, VOCABULARY, lengths.sum(), np.int32)
        totals[:] += len(ids), ids.sum(dtype=np.int64)
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        return pa.record_batch({"input_ids": pa.ListArray.from_arrays(offsets, ids)})

    write_batches(
        map(batch, range(round(tokens / TOKENS_A_BATCH) or 1)), folder / "input.arrow", pa.ipc.new_stream
    )
    np.save(folder / "expected.npy", totals)


def _totals(tables):
    """The tokens, their sum, and the rows."""
    totals = np.zeros(3, np.int64)
    for table in tables:
        assert pc.max(pc.list_value_length(table["input_ids"])).as_py() <= LENGTH
        totals += len(ids := pc.list_flatten(table["input_ids"])), pc.sum(ids).as_py(), len(table)
    return totals


def check_tokens(folder, totals):
    return (
        ""
        if np.array_equal(totals[:2], np.load(folder / "expected.npy"))
        else "other tokens than the input's"
    )


def pack_ours(folder, output, split):
    pool = mapper.Pool
    yield
    with pool(workers=WORKERS, cache_dir=output / "cache") as running:
        packed = running.pack(mapper.load(folder / "input.arrow"), "input_ids", LENGTH, split=split)
    yield
    yield _totals(packed.with_format("arrow").iter(1000))


def pack_trl(folder, output, split):
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    yield
    documents = datasets.Dataset.from_file(str(folder / "input.arrow"))
    options = {"num_proc": WORKERS, "cache_file_name": str(output / "packed.arrow")}
    packed = pack_dataset(documents, LENGTH, "wrapped" if split else "bfd", options)
    sync(list(output.glob("*.arrow")))
    yield
    yield _totals(packed.with_format("arrow").iter(1000))


def copy_tokens(folder, output, split):
    """The floor: the same bytes, copied and synced."""
    import shutil

    yield
    sync([shutil.copyfile(folder / "input.arrow", output / "copy.arrow")])
    yield
    yield _totals(pa.ipc.open_stream(pa.memory_map(str(output / "copy.arrow"))))
