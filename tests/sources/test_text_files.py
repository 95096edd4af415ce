"""CSV and JSON as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pytest
from helpers import listing

import mapper
from mapper.sources import convert
from mapper.sources.formats import json as json_reader
from mapper.sources.text import file as text_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(Windows-1252|header was found|is text)")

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
        ("t.jsonl", '{"a": "007"}\n\n{"a": 7}\n', "string at line 1 and int64 at line 3"),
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
        load("t.txt", "a,b\n")


@pytest.mark.parametrize(
    ("name", "template"), [("t.csv", "a,b\n1,{}\n2,y\n"), ("t.jsonl", '{{"b": "y"}}\n{{"b": "{}"}}\n')]
)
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
    monkeypatch.setattr(convert, "QUIET_SECONDS", 0)
    (path := tmp_path / "t.csv").write_text(CSV)
    pool = make_pool(workers=0, progress=True)
    pool.map(lambda row: None, path)
    assert "reading t.csv: 100% 3/3 rows" in capsys.readouterr().err
    before = listing(tmp_path / "cache/converted")
    assert len(pool.map(lambda row: {"y": 1}, path)) == 3
    assert listing(tmp_path / "cache/converted") == before != {}
    path.write_text("id\n9\n")
    assert pool.map(lambda row: {"y": 1}, path)[:] == {"id": [9], "y": [1]}
