"""`pool.preview`: a look at a sample, which the full job does not pay for again."""

import random
import time

import pyarrow as pa
import pytest
from helpers import numbers, shards_of, slow

import mapper
from mapper.cli import main
from mapper.compute.plan import Plan
from mapper.plan.sampling import projected_seconds
from mapper.results.segments import Cost

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("has_output", [False, True])
@pytest.mark.parametrize("threads", [None, 4])
def test_the_sample_is_spread_and_the_full_job_reuses_it_even_where_chance_had_a_say(
    pool, calls, tmp_path, threads, has_output
):
    def fn(row, index):
        calls.add(index)
        return {"y": row["x"] + index, "luck": random.random()}

    options = {"with_indices": True, "threads": threads, "output": tmp_path / "out" if has_output else None}
    preview = pool.preview(fn, numbers(400), rows=20, **options)
    tried = list(preview.rows["x"])
    assert ([x // 20 for x in tried], len({x % 4 for x in tried})) == (list(range(20)), 4)
    assert (sorted(calls.seen()), preview.rows["y"]) == (tried, [2 * x for x in tried])
    assert (preview.changed, preview.failures, (tmp_path / "out").exists()) == (None, [], False)
    assert list(pool.preview(fn, numbers(400), rows=20, **options).rows) == list(preview.rows)
    result = pool.map(fn, numbers(400), **options)
    assert (sorted(calls.seen()), result.history[-1].rows_reused) == (list(range(400)), 20)
    assert (result["y"], list(result.select(tried))) == (list(range(0, 800, 2)), list(preview.rows))
    assert mapper.load(shards_of(result.path))["y"] == list(range(0, 800, 2))


def test_failed_rows_are_listed_and_the_full_job_tries_them_again(inline, calls):
    def fn(row):
        calls.add(row["x"])
        return {"y": 1 // (row["x"] % 5 or calls.seen().count(row["x"]) - 1)}

    preview = inline.preview(fn, numbers(20), version="1")
    assert ([one.row for one in preview.failures], len(preview.rows), len(calls.seen())) == (
        [0, 5, 10, 15],
        16,
        20,
    )
    assert (
        "20 of 20 rows, 4 failed" in repr(preview),
        "Row 5 failed: ZeroDivisionError" in repr(preview),
    ) == (True, True)
    assert (len(inline.map(fn, numbers(20), version="1")), calls.seen()[20:]) == (20, [0, 5, 10, 15])


def test_a_batched_function_gets_the_batches_of_the_full_job(inline, calls):
    def fn(batch):
        calls.add(batch["x"])
        return {"first": batch["x"][:1] * len(batch["x"])}

    preview = inline.preview(fn, numbers(95), rows=25, batched=True, batch_size=10)
    assert (len(calls.seen()), preview.rows["first"]) == (3, [x - x % 10 for x in preview.rows["x"]])
    inline.map(fn, numbers(95), batched=True, batch_size=10)
    assert sorted(x for batch in calls.seen() for x in batch) == list(range(95))


def version(method, modulus):
    def step(row):
        time.sleep(1e-4)
        is_marked = row["x"] % modulus == 0
        return {
            "map": {"label": "marked" if is_marked else "plain", "score": float("nan")},
            "filter": is_marked,
            "flat_map": [{"n": row["x"]}] * (1 + is_marked),
        }[method]

    return step


@pytest.mark.parametrize("method", ["map", "filter", "flat_map"])
@pytest.mark.parametrize("earlier", ["cache", "output", "preview"])
def test_changed_counts_the_rows_that_differ_from_the_last_version(inline, tmp_path, method, earlier):
    tried = list(inline.preview(lambda row: None, numbers(200), rows=50).rows["x"])
    getattr(inline, method)(version(method, 7), numbers(200))
    if earlier == "preview":
        inline.preview(version(method, 2), numbers(200), rows=50, method=method)
    else:
        getattr(inline, method)(
            version(method, 2), numbers(200), output=tmp_path / "out" if earlier == "output" else None
        )
    preview = inline.preview(version(method, 4), numbers(200), rows=50, method=method)
    differing = [x for x in tried if x % 4 == 2]
    assert (preview.changed, f"Changed: {len(differing)} of 50 rows" in repr(preview)) == (
        len(differing),
        True,
    )
    old, new = {"map": ("'marked'", "'plain'"), "filter": ("True", "False")}.get(method) or (None, None)
    first = repr(preview).splitlines()[4].split()
    assert first == [
        *[str(differing[0])] * 2,
        *([old, new] if old else [f"{differing[0]},", *[str(differing[0])] * 2]),
    ]


def test_a_preview_of_a_finished_job_calls_nothing_and_finds_no_change(inline, calls):
    def fn(row):
        calls.add(row["x"])
        return {"y": 1}

    inline.map(fn, numbers(30))
    preview = inline.preview(fn, numbers(30), rows=5)
    assert (len(calls.seen()), preview.changed, preview.seconds, len(preview.rows)) == (30, 0, 0, 5)


def test_cache_false_runs_the_sample_again_and_replaces_no_answer_of_the_job(inline, calls):
    def fn(row):
        calls.add(row["x"])

    inline.map(fn, numbers(30))
    inline.preview(fn, numbers(30), rows=5, cache=False)
    inline.map(fn, numbers(31))
    assert len(calls.seen()) == 30 + 5 + 1


def test_a_preview_is_not_taken_once_a_file_that_it_read_has_changed(inline, tmp_path):
    def fn(row):
        return {"y": (tmp_path / "prompt.txt").read_text()}

    (tmp_path / "prompt.txt").write_text("old")
    inline.preview(fn, numbers(30), rows=5)
    (tmp_path / "prompt.txt").write_text("newer")
    assert inline.preview(fn, numbers(30), rows=5).changed == 5
    (tmp_path / "prompt.txt").write_text("the newest")
    assert set(inline.map(fn, numbers(30))["y"]) == {"the newest"}


@pytest.mark.parametrize("source", [slow("table"), "result", slow("output")])
def test_the_projected_bytes_are_near_what_the_job_writes(inline, tmp_path, source):
    data = mapper.load({"text": [f"{x:0300}" for x in range(5000)]})
    data = inline.map(lambda row: None, data) if source == "result" else data
    options = {"output": tmp_path / "out"} if source == "output" else {}

    def fn(row):
        return {"half": row["text"][:150]}

    projected = inline.preview(fn, data, **options).bytes
    assert projected / inline.map(fn, data, **options).history[-1].bytes_written == pytest.approx(1, abs=0.1)


def test_the_projected_seconds_follow_the_lanes_the_rate_and_the_set_up():
    costs = [Cost(3.1, 5.0), *[Cost(0.1, None)] * 9]
    assert projected_seconds(costs, 1000, Plan(), 4) == pytest.approx(8 + 25)
    assert projected_seconds(costs, 1000, Plan(threads=50), 4) == pytest.approx(8 + 2)
    assert projected_seconds(costs, 1000, Plan(is_async=True, rate_limit="10/s"), 4) == pytest.approx(
        8 + 101.5
    )
    assert projected_seconds([*costs, *[None] * 10], 1000, Plan(), 4) == pytest.approx(8 + 12.5)


def test_the_waits_for_a_turn_are_no_part_of_a_call(pool):
    assert pool.preview(lambda row: None, numbers(1004), rows=4, rate_limit="5/s").seconds == pytest.approx(
        203, abs=5
    )


def test_the_report_says_when_calls_are_too_quick_to_time(inline):
    assert "too quick to time" in repr(inline.preview(lambda row: None, numbers(500)))
    assert "too quick to time" not in repr(
        inline.preview(lambda row: time.sleep(0.002), numbers(500), rows=5)
    )


def test_the_report_keeps_a_users_text_as_text(inline):
    def fn(row):
        assert row["<i>"] != "$x$", "\x1b[31m<script>"
        return {"out": row["<i>"] * 50}

    preview = inline.preview(fn, {"<i>": ["<b>\x1b[2J\n", "$x$", "日本語"]}, desc="\x1b]0;")
    text, page = repr(preview), preview._repr_html_()
    assert ("\x1b" in text + page, [tag for tag in ("<i>", "<b>", "<script>") if tag in page]) == (False, [])
    assert ("&lt;b&gt;" in page, max(map(len, text.splitlines())) <= 120, len(text.splitlines())) == (
        True,
        True,
        6,
    )


def test_splits_formats_features_and_an_empty_input(inline):
    labelled = mapper.load(
        {"label": ["a", "b"]}, schema={"label": mapper.ClassLabel(["a", "b"])}
    ).with_format("numpy")
    empty = mapper.load(pa.table({"label": pa.array([], pa.int64())}))
    previews = inline.preview(lambda row: {"n": 1}, {"train": labelled, "test": empty})
    assert previews["train"].rows.features["label"] == labelled.features["label"]
    assert (type(previews["train"].rows[0]["n"]).__name__, len(previews["test"].rows)) == ("int64", 0)
    assert "0 of 0 rows" in repr(previews["test"])


def test_cleaning_the_cache_removes_previews(inline, tmp_path, capsys):
    inline.preview(lambda row: {"y": 1}, numbers(5))
    assert main(["cache", "clean", "--cache-dir", str(tmp_path / "cache")]) == 0
    assert list((tmp_path / "cache/results").iterdir()) == []


@pytest.mark.parametrize(
    "options", [{"rows": 0}, {"method": "reduce"}, {"rate_limit": "often"}, {"on_error": "x"}]
)
def test_a_wrong_preview_is_refused(inline, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        inline.preview(lambda row: None, numbers(5), **options)
