"""A small random input, as Parquet files or in memory, and the edits that a user might make to it."""

import dataclasses
import json

import pyarrow as pa
import pyarrow.parquet as pq

import mapper


def labels(*names):
    return pa.field("label", pa.int64(), metadata={"mapper.labels": json.dumps(names)})


def fields(name, *types):
    return [pa.field(name, one) for one in types]


# Some of a column's types hold the same bytes, and yet give a function other values.
FIELDS = {
    "id": [pa.field("id", pa.int64(), nullable=False), *fields("id", pa.int64(), pa.duration("s"))],
    "text": fields("text", pa.string(), pa.large_string(), pa.binary()),
    "small": fields("small", pa.int8(), pa.int64(), pa.float64()),
    "ratio": fields("ratio", pa.float32(), pa.float64()),
    "kind": fields("kind", pa.dictionary(pa.int8(), pa.string()), pa.string()),
    "label": [labels("cat", "dog", "eel"), labels(*"abcdefgh"), pa.field("label", pa.int64())],
    "tags": fields("tags", pa.list_(pa.int64()), pa.large_list(pa.int8()), pa.list_(pa.float64())),
    "meta": fields(
        "meta",
        pa.struct([("a", pa.int64()), ("b", pa.string())]),
        pa.struct([("b", pa.string()), ("a", pa.int64())]),
        pa.struct([("c", pa.int64()), ("b", pa.string())]),
    ),
    "extra": fields("extra", pa.bool_()),
}


def random_row(rng):
    number = rng.randrange(3)
    return {
        "id": rng.randrange(1000),
        "text": rng.choice([None, "", "é", *[f"text {rng.randrange(100)}"] * 9]),
        "small": rng.choice([None, 0, -1, rng.randrange(128)]),
        "ratio": rng.choice([None, 0.0, -0.0, float("nan"), 0.1, rng.randrange(40) / 4]),
        "kind": rng.choice([None, "red", "green", "blue"]),
        "label": rng.randrange(3),
        "tags": rng.choice([None, [], [None], [0], [1, 2], [rng.randrange(9)]]),
        "meta": rng.choice([None, {}, {"a": number, "c": number}, {"a": number, "b": "b", "c": number}]),
        "extra": rng.choice([None, True, False]),
    }


def random_rows(rng):
    rows = [random_row(rng) for _ in range(rng.randint(5, 10))]
    return rows + rng.choices(rows, k=2)


@dataclasses.dataclass
class Input:
    """Rows hold a value for every column, so that one which is dropped can come back."""

    files: dict[int, list[dict]]
    fields: list[pa.Field]
    is_in_memory: bool

    @classmethod
    def random(cls, rng):
        files = {number: random_rows(rng) for number in rng.sample(range(100), rng.randint(2, 4))}
        return cls(files, [kinds[0] for name, kinds in FIELDS.items() if name != "extra"], rng.random() < 0.3)

    def tables(self):
        schema = pa.schema(self.fields, metadata={"origin": "test"})
        return {f"{n}.parquet": pa.Table.from_pylist(self.files[n], schema) for n in sorted(self.files)}

    def load(self, folder):
        """Brings `folder` up to date, and leaves alone the files that are so already."""
        tables = self.tables()
        if self.is_in_memory:
            return mapper.load(pa.concat_tables(tables.values()))
        folder.mkdir(exist_ok=True)
        wanted = {folder / name: parquet_bytes(table) for name, table in tables.items()}
        gone = {path.read_bytes(): path for path in folder.iterdir() if path not in wanted}
        for path, content in wanted.items():
            if content in gone:
                gone.pop(content).replace(path)
            elif not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)
        for path in set(folder.iterdir()) - set(wanted):
            path.unlink()
        return mapper.load(folder)

    def _some_file(self, rng):
        return rng.choice(sorted(self.files))

    def _unused_number(self, rng):
        return rng.choice([number for number in range(100) if number not in self.files])

    def change_cells(self, rng):
        rows = self.files[self._some_file(rng)]
        for index in rng.sample(range(len(rows)), min(len(rows), 3)):
            name = rng.choice(self.fields).name
            rows[index] = {**rows[index], name: random_row(rng)[name]}

    def insert_rows(self, rng):
        for rows in self.files.values():
            rows.insert(rng.randint(0, len(rows)), random_row(rng))

    def delete_rows(self, rng):
        share = rng.choice([0.1, 0.5])
        for rows in self.files.values():
            rows[:] = [row for row in rows if rng.random() > share]

    def duplicate_rows(self, rng):
        originals = self.files[self._some_file(rng)][:3]
        self.files[self._some_file(rng)].extend(originals * 2)

    def reorder_rows(self, rng):
        for rows in self.files.values():
            rng.shuffle(rows)

    def add_file(self, rng):
        self.files[self._unused_number(rng)] = random_rows(rng) if rng.random() < 0.85 else []

    def remove_file(self, rng):
        if len(self.files) > 1:
            del self.files[self._some_file(rng)]

    def rename_file(self, rng):
        number = self._unused_number(rng)
        self.files[number] = self.files.pop(self._some_file(rng))

    def move_between_disk_and_memory(self, rng):
        self.is_in_memory = not self.is_in_memory

    def add_column(self, rng):
        if absent := [name for name in FIELDS if name not in [field.name for field in self.fields]]:
            self.fields.insert(rng.randint(0, len(self.fields)), FIELDS[rng.choice(absent)][0])

    def drop_column(self, rng):
        if len(self.fields) > 1:
            del self.fields[rng.randrange(len(self.fields))]

    def reorder_columns(self, rng):
        rng.shuffle(self.fields)

    def retype_columns(self, rng):
        for index in rng.sample(range(len(self.fields)), min(len(self.fields), 3)):
            self.fields[index] = rng.choice(FIELDS[self.fields[index].name])


def parquet_bytes(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=8)
    return sink.getvalue().to_pybytes()


ROW_EDITS = [
    Input.change_cells,
    Input.insert_rows,
    Input.delete_rows,
    Input.duplicate_rows,
    Input.reorder_rows,
    Input.add_file,
    Input.remove_file,
    Input.rename_file,
    Input.move_between_disk_and_memory,
]
COLUMN_EDITS = [Input.add_column, Input.drop_column, Input.reorder_columns, Input.retype_columns]
