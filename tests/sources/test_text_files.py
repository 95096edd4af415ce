"""CSV and JSON as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import warnings
import zipfile

import pyarrow as pa
import pytest
from helpers import listing, slow, write_arrow

import mapper
from mapper.fs.paths import stamp_of
from mapper.results.converted import converted_path
from mapper.sources import compression, drafts
from mapper.sources.formats import json as json_reader
from mapper.sources.text import csv_records
from mapper.sources.text import file as text_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(Windows-1252|left out|is text)")

ROWS = [
    {"id": 2**63 - 1, "zip": "00123", "name": None, "price": 1234.5, "ok": True, "day": "2024-01-02"},
    {
        "id": 2,
        "zip": "10115",
        "name": 'Zoë "Z", Köln;\nline two',
        "price": 2.0,
        "ok": False,
        "day": "2024-03-15",
    },
    {"id": 3, "zip": "75001", "name": "NA", "price": None, "ok": True, "day": "2023-12-31"},
]


def as_csv(delimiter=",", decimal=".", **options):
    text = io.StringIO()
    rows = [{**row, "price": row["price"] and str(row["price"]).replace(".", decimal)} for row in ROWS]
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n", **options}).writerows(
        [rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner", data)
    return file.getvalue()


CSV, LINES = as_csv(), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "plain.csv": CSV,
    "my file [1].CSV": CSV.rstrip(),
    "crlf.csv": as_csv(lineterminator="\r\n"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "tabs.tsv": as_csv("\t"),
    "pipes.csv": as_csv("|"),
    "german.csv": as_csv(";", ","),
    "grouped.csv": as_csv(";", ",").replace("1234,5", "1.234,5"),
    "announced.csv": "sep=;\n" + as_csv(";"),
    "blank rows.csv": "\n" + as_csv(lineterminator="\n\n") + ",,,,,\n",
    "title.csv": "Sales report\n" + CSV,
    "padded title.csv": "Sales,,,,,\nExported:,2024,,,,\n,,,,,\n" + CSV,
    "empty columns.csv": as_csv(lineterminator="\r\n").replace("\r\n", ",,\n"),
    "plain.jsonl": LINES,
    "blank.ndjson": LINES.replace("}\n", "}\r\n\r\n"),
    "lines.json": LINES,
    "array.JSON": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    **{
        f"{encoding}.{kind}": text.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
        for kind, text in (("csv", CSV), ("jsonl", LINES))
    },
    **{
        f"packed.csv.{name}": pack(CSV.encode())
        for name, pack in {
            "gz": gzip.compress,
            "bz2": bz2.compress,
            "xz": lzma.compress,
            "zip": zipped,
        }.items()
    },
    "packed.csv.lz4": pa.compress(CSV.encode(), "lz4", asbytes=True),
    "packed but not named so.csv": gzip.compress(CSV.encode()),
    "named so but not packed.csv.gz": CSV,
    "section sign.csv": "sep=§\n" + as_csv("§"),
    "packed.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
}


@pytest.fixture
def load(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return mapper.load(tmp_path / name, **options)

    return run


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_rows(load, name):
    assert repr(list(load(name, SAVED_AS[name]))) == repr(ROWS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["", "1"], [None, 1]),
        (["1", "NA", " 2 "], [1, None, 2]),
        (["1", "0.5", "1e3"], [1.0, 0.5, 1000.0]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["1,234.5", "7"], [1234.5, 7.0]),
        (["1,234", "7"], ["1,234", "7"]),
        (["TRUE", "false"], [True, False]),
        (["", ""], [None, None]),
        *(
            (cells, cells)
            for cells in (
                ["1", "007"],
                ["+4930123", "1"],
                ["1", str(2**64)],
                [str(2**53 + 1), "0.5"],
                ["12e4567", "1"],
                ["1,2", "3"],
                ["true", "1"],
                ["1", "1 2"],
                ["1", "1e999"],
                ["NA", "None"],
            )
        ),
    ],
    ids=str,
)
def test_a_csv_column_gets_a_type_only_if_every_value_survives(load, cells, expected):
    assert repr(load("t.tsv", "k\tv\n" + "".join(f"k\t{cell}\n" for cell in cells))[:]["v"]) == repr(expected)


def test_types_are_judged_from_the_whole_file_and_from_all_the_files(load, tmp_path):
    data = load("1.csv", "a,b,c\n" + "1,1,\n" * 150_000 + "00123,0.5,7\n")
    assert (data[0], data[-1]) == ({"a": "1", "b": 1.0, "c": None}, {"a": "00123", "b": 0.5, "c": 7})
    load("2.csv", "a,b,c\n5,5,5\n")
    assert mapper.load(tmp_path)[-1] == {"a": "5", "b": 5.0, "c": 5}
    data = load("t.jsonl", '{"a": 1}\n' * 10_000 + '{"a": 0.5, "late": {"k": [1]}}')
    assert repr([data[0], data[-1]]) == repr([{"a": 1.0, "late": None}, {"a": 0.5, "late": {"k": [1]}}])


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("one.csv", 'text\n"a, b"\nc; d\n""\n', [{"text": "a, b"}, {"text": "c; d"}, {"text": None}]),
        ("one.csv", "tags\na;b\nc;d\n", [{"tags": "a;b"}, {"tags": "c;d"}]),
        (
            "raw.tsv",
            'a\tb\n"Hi" she said\t1\n"open\t2\n',
            [{"a": '"Hi" she said', "b": 1}, {"a": '"open', "b": 2}],
        ),
        ("lines.csv", 'a,b\n1,"2\n3"\n', [{"a": 1, "b": "2\n3"}]),
        ("index.csv", ",a\n0,x\n", [{"Unnamed: 0": 0, "a": "x"}]),
        ("years.csv", "name,2020,2021\nx,1,2\n", [{"name": "x", "2020": 1, "2021": 2}]),
        ("spaced.csv", 'a, b\n1, "x, y"\n', [{"a": 1, "b": "x, y"}]),
        ("joined.csv", "a,b\n1,2\na,b\n3,4\n", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("magic.csv", "PAR1,b\nx,y\n", [{"PAR1": "x", "b": "y"}]),
        ("header.csv", "a,b\n", []),
        ("empty.jsonl", "", []),
        ("row.json", '{"a": 1, "b": [2]}', [{"a": 1, "b": [2]}]),
    ],
)
def test_unusual_but_clear_files(load, name, content, rows):
    assert list(load(name, content)) == rows


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", "a,b\n1,2\n3\n4,5\n", "line 3: it has 1 cells"),
        ("t.csv", "a,b\n1,2,3\n4,5,6\n", "line 2: it has 3 cells"),
        ("t.csv", 'a,b\n1,"x\ny"\n2,"open\n3,z\n', "line 4: a quoted value"),
        ("t.csv", "", "no header"),
        ("t.csv", "Who,,What,\nid,name,x,y\n1,a,2,3\n", "line 1: .*two rows"),
        ("t.csv", "a,a\n1,2\n", "line 1: .*two columns named 'a'"),
        ("t.csv", "1.5,x\n2.5,y\n", "line 1: .*not a header"),
        ("t.csv", "a;b\n1,5;7\n2,5;1.234\n", "line 3: '1.234' in column 'b'"),
        ("t.csv", "a,b\n1,Привет мир\n".encode("cp1251"), "line 2: it is not UTF-8"),
        ("t.csv", "a,b\n1,é\n".encode() + b"2,\xe9\n", "line 3: it is not UTF-8"),
        ("t.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "cut short"),
        ("t.jsonl", '{"a": 1}\n\n{"a": tru}\n', "line 3: invalid JSON"),
        ("t.jsonl", '{"a": 1}\n{"a": "cut', "line 2: .*mid-record"),
        ("t.json", '[{"a": 1},\n{"a": 2}', "line 2: the array is never closed"),
        ("t.jsonl", '{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("t.jsonl", '{"a": 1}\n{"a": 1e999}', "line 2: 1e999 is too large"),
        ("t.jsonl", '{"a": 1}\n{"a": 100000000000000000000}', "line 2: .*64 bits"),
        ("t.jsonl", '{"a": 1}\n7', "line 2: a record must be an object"),
        ("t.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*nested"),
        ("t.jsonl", '{"a": ' + "[" * 100_000, "line 1: .*nested"),
        ("t.json", '{"a": [1, 2], "b": [3, 4]}', "line 1: .*one object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_line_and_cause(load, name, content, words):
    with pytest.raises(mapper.InputError, match=f"{name}.*{words}"):
        load(name, content)


def test_a_guess_is_not_silent(load):
    with pytest.warns(UserWarning, match="Windows-1252"):
        load("a.csv", SAVED_AS["cp1252.csv"])
    with pytest.warns(UserWarning, match="header was found at line 2"):
        load("b.csv", SAVED_AS["title.csv"])
    with pytest.warns(UserWarning, match="column 'b' has commas between digits"):
        load("d.tsv", "a\tb\nx\t3,14\n")
    assert load("d.tsv", "a\tb\nx\t3,14\n", schema={"b": pa.float64()})["b"] == [3.14]
    with pytest.warns(UserWarning, match="line 5: 'Total' is not a number, so column 'a' is text"):
        load("c.csv", "a,b\n1,1\n2,2\n3,3\nTotal,6\n")


def test_schema_and_file_format_settle_what_a_file_does_not_say(load):
    schema = pa.schema({"n": pa.int8(), "zip": pa.string(), "day": pa.date32()})
    assert (
        repr(load("t.txt", "007,123,2024-01-02\n", file_format="csv", schema=schema)[0])
        == "{'n': 7, 'zip': '123', 'day': datetime.date(2024, 1, 2)}"
    )
    with pytest.raises(mapper.InputError, match=r"line 3: '1\.5' in column 'n'"):
        load("t.csv", "n\n1\n1.5\n2\n", schema={"n": pa.int8()})
    with pytest.raises(mapper.InputError, match="file_format="):
        load("t.dat", "a,b\n")


@pytest.mark.parametrize(
    ("name", "template"), [("t.csv", "a,b\n1,{}\n2,y\n"), ("t.jsonl", '{{"b": "y"}}\n{{"b": "{}"}}\n')]
)
@pytest.mark.slow
def test_very_long_lines_are_read_up_to_the_limit(load, monkeypatch, name, template):
    assert "x" * 20_000_000 in load(name, template.format("x" * 20_000_000))["b"]
    monkeypatch.setattr(text_file, "MAX_RECORD_CHARS", 2_000_000)
    with pytest.raises(mapper.InputError, match=r"line 2: .*longer than the limit"):
        load(name, template.format("x" * 5_000_000))


def test_records_that_straddle_the_readers_buffer(load, monkeypatch):
    for size in range(1, 40):
        monkeypatch.setattr(json_reader, "CHUNK_CHARS", size)
        monkeypatch.setattr(text_file, "BLOCK_BYTES", size)
        assert list(load(f"{size}.json", json.dumps(ROWS, indent=1))) == ROWS


def test_a_file_is_converted_once_into_the_pools_cache_with_progress(
    make_pool, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(drafts, "QUIET_SECONDS", 0)
    (path := tmp_path / "t.csv").write_text(CSV)
    pool = make_pool(workers=0, progress=True)
    pool.map(lambda row: None, path)
    assert "reading t.csv: 100% 3/3 rows" in capsys.readouterr().err
    [converted] = (tmp_path / "cache/converted").iterdir()
    before = listing(converted)
    assert len(pool.map(lambda row: {"y": 1}, path)) == 3
    assert (list(converted.parent.iterdir()), listing(converted)) == ([converted], before)
    path.write_text("id\n9\n")
    assert pool.map(lambda row: {"y": 1}, path)[:] == {"id": [9], "y": [1]}


def loaded_with_warnings(load, name, content, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = [tuple(row.values()) for row in load(name, content, **options)]
    assert {warning.filename for warning in caught} <= {__file__}
    return rows, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("content", "line", "guessed", "stated"),
    [
        ("a,b\n1.0,x\n,\n3.0,z\n", 3, [(1.0, "x"), (3.0, "z")], [(1.0, "x"), (None, None), (3.0, "z")]),
        ("w,l\nis,be\nw,l\n\nx,y\n", 3, [("is", "be"), ("x", "y")], [("is", "be"), ("w", "l"), ("x", "y")]),
        ('a,b\n"x\ny",z\n,\n', 4, [("x\ny", "z")], [("x\ny", "z"), (None, None)]),
        (",\na,b\nx,y\n", 1, [("x", "y")], [("a", "b"), ("x", "y")]),
        ("Sales,\na,b\nx,y\n", 1, [("x", "y")], [("a", "b"), ("x", "y")]),
    ],
)
def test_a_line_is_left_out_only_with_a_warning_and_never_with_a_delimiter(
    load, content, line, guessed, stated
):
    rows, said = loaded_with_warnings(load, "t.csv", content)
    assert rows == guessed
    assert f"line {line}: left out" in said
    assert "delimiter=" in said
    assert loaded_with_warnings(load, "t.csv", content, delimiter=",") == (stated, "")


def test_a_warning_comes_at_every_load_and_at_the_users_line_from_any_thread(make_pool, tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n,\n")
    pool = make_pool(workers=1)
    splits = {"train": mapper.load({"a": [0]}), "test": mapper.load({"a": [0]})}
    for words, call in [
        ("line 3", lambda: mapper.load(path)),
        ("line 3", lambda: mapper.load(path)),
        ("line 3", lambda: mapper.load_splits({"train": path})),
        ("line 3", lambda: pool.map(lambda row: None, path)),
        ("1 row failed", lambda: pool.map(lambda row: 1 / 0, splits, on_error="skip")),
        ("1 row failed", lambda: pool.submit(lambda row: 1 / 0, {"a": [0]}, on_error="skip").result()),
    ]:
        with pytest.warns(UserWarning, match=words) as caught:
            call()
        assert {(one.filename, one.lineno) for one in caught} == {(__file__, call.__code__.co_firstlineno)}


def test_with_a_delimiter_nothing_is_guessed(load):
    assert load("t.txt", "7;b, c\n1;x, y\n", delimiter=";")[:] == {"7": [1], "b, c": ["x, y"]}
    assert load("t.csv", "a|b\nx|y\n", delimiter=",")[:] == {"a|b": ["x|y"]}
    assert load("t.csv", "a¦b\nx¦\x01\n", delimiter="¦")[:] == {"a": ["x"], "b": ["\x01"]}
    with pytest.raises(mapper.InputError, match=r"line 2: it has 2 cells.*delimiter="):
        load("t.csv", "A title\na,b\n", delimiter=",")
    with pytest.raises(mapper.InputError, match=r"not a header.*delimiter="):
        load("t.csv", "7,b\n1,x\n")


@pytest.mark.parametrize(
    "options",
    [{"delimiter": ""}, {"delimiter": "::"}, {"delimiter": '"'}, {"encoding": "hex"}, {"encoding": 8}],
)
def test_an_impossible_delimiter_or_encoding_is_named(load, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load("t.csv", CSV, **options)


@pytest.mark.parametrize(("text", "encoding"), [("Привет мир", "cp1251"), ("日本語の文", "shift_jis")])
@pytest.mark.parametrize(("name", "template"), [("t.csv", "a\n{}\n"), ("t.jsonl", '\n{{"a": "{}"}}\n')])
def test_another_encoding_is_refused_until_it_is_named(load, name, template, text, encoding):
    content = template.format(text).encode(encoding)
    with pytest.raises(mapper.InputError, match=r"line 2: .*encoding="):
        load(name, content)
    assert loaded_with_warnings(load, name, content, encoding=encoding) == ([(text,)], "")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("€ 5; £", "cp1252"),
        ("°C \x1b", "cp1252"),
        ("é", "cp1252"),
        ("é\0\x01", "utf-8"),
        ("имя", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("ascii_rows", [0, 40_000])
def test_an_encoding_is_found_from_little_evidence_however_late(load, text, encoding, ascii_rows):
    header = text if encoding.startswith("utf-16") else "a"
    data = load("t.tsv", (f"{header}\tb\n" + "x\ty\n" * ascii_rows + f"x\t{text}").encode(encoding))
    assert data[-1] == {header: "x", "b": text}


def test_the_encoding_and_delimiter_tell_jobs_apart_and_reach_a_resume(pool, tmp_path):
    (path := tmp_path / "t.csv").write_bytes("a;b\nż;1\n".encode("cp1250"))

    def fn(row):
        return {"seen": row["a"] * (tmp_path / "go").stat().st_size}

    errors = {}
    for encoding in ("cp1250", "latin-1"):
        with pytest.raises(mapper.MapError) as errors[encoding]:
            pool.map(fn, mapper.load(path, encoding=encoding, delimiter=";"))
    (tmp_path / "go").write_text("1")
    assert [pool.resume(error.value.path)[0]["seen"] for error in errors.values()] == ["ż", "¿"]


@pytest.mark.parametrize("options", [{}, {"delimiter": "\t"}])
@pytest.mark.parametrize("third", [("x", 'shut"'), ('shut"', "x")])
def test_a_stray_quote_between_tabs_swallows_no_row(load, options, third):
    rows = [("x", '"open'), ("x", "y"), third, ("x", "z")]
    content = "a\tb\n" + "".join(f"{first}\t{second}\n" for first, second in rows)
    found, said = loaded_with_warnings(load, "t.tsv", content, **options)
    assert found == rows
    assert "line 2: a quote opens" in said


def test_a_quoted_value_that_looks_like_rows_can_be_kept_whole(load):
    content = 'a\tb\nx\t"one\ntwo\tthree"\n'
    rows, said = loaded_with_warnings(load, "t.tsv", content, file_format="csv", delimiter="\t")
    assert (rows, "line 2: a quoted value" in said) == ([("x", "one\ntwo\tthree")], True)
    rows, said = loaded_with_warnings(load, "t.tsv", content + '"needs\tquotes"\ty\n')
    assert (rows[0], "line 2: a quoted value" in said) == (("x", "one\ntwo\tthree"), True)


@pytest.mark.parametrize("row", ["x\tsplit\rhere", "split\rhere\tx"])
def test_a_lone_carriage_return_is_named(load, row):
    with pytest.raises(mapper.InputError, match="line 3: a value holds a carriage return"):
        load("t.tsv", f"a\tb\nx\ty\n{row}\nx\ty\n")
    rows, said = loaded_with_warnings(load, "t.csv", "a\nsplit\rhere\n")
    assert (len(rows), "line 2: a lone carriage return" in said) == (2, True)
    assert loaded_with_warnings(load, "t.csv", "a\rx\ry\r") == ([("x",), ("y",)], "")


def test_zstd_with_the_longest_window(load):
    zstd = compression.zstd
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = (
        packer.compress(LINES.encode()) + packer.flush()
    )  # As from a pipe, so the window is not cut to size.
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.ZstdDecompressor().decompress(content, 1)
    assert list(load("t.jsonl.zst", content)) == ROWS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(20))
def test_any_cells_come_back_as_written_wherever_the_blocks_end(load, monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.setattr(text_file, "BLOCK_BYTES", pick.randint(1, 30))
    monkeypatch.setattr(csv_records, "BLOCK_CHARS", pick.randint(1, 30))
    rows = [
        ["".join(pick.choices('x"é,\n\r \ufeff;', k=pick.randint(1, 6))) for _ in range(3)] for _ in range(15)
    ]
    text = io.StringIO()
    csv.writer(text).writerows([["a", "b", "c"], *(row + [""] * pick.randrange(3) for row in rows)])
    schema = dict.fromkeys("abc", pa.string())
    data = load("t.csv", text.getvalue(), delimiter=",", encoding="utf-8", schema=schema)
    assert [list(row.values()) for row in data] == rows


def outcome_of(load, name, content):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            table = load(name, content).to_arrow()
            found = f"{table.schema} {table.to_pylist()}"
        except mapper.InputError as error:
            found = str(error).partition(", at '")[0]  # How much it quotes depends on where the buffer ends.
    return f"{found} {[str(one.message) for one in caught]}".replace(name, "")


ODD_VALUES = r"""
    null true 7 -7 -0 -0.0 1.0 1e3 1e999 1e-999 01 1. NaN -NaN Inf -Infinity 9007199254740993 9223372036854775808
    -9223372036854775809 "5" "2024-01-02" "\udc00" "\ud800" "\ud83d\ude00" "\u0000" "\x"
    [] [null] [null,1] [[]] [0.5] {} {"k":null} {"k":1,"k":2} {"k":null,"k":2} {"z":1} [{"k":0.5},null]
"""
ODD_LINES = '| |null|7|[{}]|{}|{} {}|{\n}|\ufeff{}|{}\0{}|{},|{"new":1}|{"i":null,"i":1}'


def random_json_lines(pick):
    usual = {
        "i": ["1", "-3", "null", str(2**60)][: pick.randint(1, 4)],
        "f": ["0.1", "2", "-0.0", repr(pick.random() * 10 ** pick.randint(-320, 15)), "null"],
        "t": ['"é\\n"', '"2024-01-02"', '""', "null"],
        "n": ["null"],
        "e": ["[]", "[null]", "null"],
        "l": ["[1,2]", "[null,-1]", "[]", "null"],
        "s": ['{"k":1}', "{}", "null"],
        "ls": ['[{"k":1},null,{}]', "[]", "null"],
        "b": ["true", "null"],
    }
    keys = pick.sample(list(usual), pick.randint(0, 4))
    rows = [{key: pick.choice(usual[key]) for key in keys if pick.random() < 0.9} for _ in range(40)]
    if keys and pick.random() < 0.75:
        pick.choice(rows[20:])[pick.choice(keys)] = pick.choice(ODD_VALUES.split())
    lines = ["{" + ",".join(f'"{key}":{value}' for key, value in row.items()) + "}" for row in rows]
    lines.insert(pick.randint(20, 40), pick.choice(ODD_LINES.split("|")) if pick.random() < 0.25 else "")
    return pick.choice(["\n", "\r\n"]).join(lines)


@pytest.mark.parametrize("seeds", [range(60), slow(range(60, 1000))], ids=str)
def test_json_lines_are_the_same_whether_arrow_or_python_reads_them(load, monkeypatch, seeds):
    read_lines, taken = json_reader.read_lines, []

    def counted(*arguments):
        taken.append(read_lines(*arguments))
        return taken[-1]

    monkeypatch.setattr(text_file, "BLOCK_BYTES", 64)
    monkeypatch.setattr(json_reader, "CHUNK_CHARS", 100)
    monkeypatch.setattr(json_reader, "CHUNK_CELLS", 1)
    monkeypatch.setattr(json_reader, "CHUNK_ROWS", 8)
    for seed in seeds:
        content = random_json_lines(random.Random(seed))
        monkeypatch.setattr(json_reader, "read_lines", counted)
        quick = outcome_of(load, f"quick-{seed}.jsonl", content)
        monkeypatch.setattr(json_reader, "read_lines", lambda *_: None)
        assert quick == outcome_of(load, f"plain-{seed}.jsonl", content), seed
    assert sum(map(bool, taken)) > len(taken) / 2


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_counting_quotes_finds_the_records_that_the_grammar_does(tmp_path, monkeypatch, delimiter):
    def records():
        found = []
        try:
            for block in csv_records.Dialect(delimiter).records(text_file.TextFile(str(path), "utf-8"), 9):
                found += block.pairs()
        except csv_records.BadQuoting as error:
            found.append(error.line)
        return found

    monkeypatch.setattr(text_file, "BLOCK_BYTES", 9)
    path, pick = tmp_path / "t.csv", random.Random(0)
    for _ in range(300):
        path.write_bytes(
            "".join(pick.choices([*'é"\n\r', delimiter, f'{delimiter}"a\n""b"\n'], k=12)).encode()
        )
        counted = records()
        with monkeypatch.context() as patch:
            patch.setattr(csv_records.Dialect, "_outside_quotes", lambda *_: None)
            assert counted == records(), path.read_bytes()


def test_what_the_first_release_misread_is_not_served_from_its_cache(tmp_path):
    (path := tmp_path / "t.tsv").write_text('a\tb\nx\t"y\nx\ty"\n')
    key = [1, vars(stamp_of(path)), "tsv", bytes(pa.schema([]).serialize()).hex()]
    (old := converted_path(mapper.Config().cache_dir, key)).parent.mkdir(parents=True)
    write_arrow(old, pa.table({"a": ["x"], "b": ["y\nx\ty"]}), stream=True)
    with pytest.warns(UserWarning, match="a quote opens"):
        assert mapper.load(path)["b"] == ['"y', 'y"']
