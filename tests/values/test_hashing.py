"""Keys follow the values, and not how Arrow holds them."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import PUBLIC_FILES

from mapper.values.hashing import key_of, row_keys

COLUMNS = [
    pa.array([0, None, 1, 256]),
    pa.array([0.0, -0.0, None, float("nan")]),
    pa.array([True, None, False]),
    pa.array(["", None, "a", "a\0", "ab" * 400]),
    pa.array([b"ab", None, b"ba"], pa.binary(2)),
    pa.array(["", None, "a long enough text"], pa.string_view()),
    pa.array(["b", None, "a"]).dictionary_encode(),
    pa.array([[], None, [None], [0], [0, None], [None, 0], [0, 0]]),
    pa.array([["a", "b"], ["ab"], ["ab", ""], ["", "ab"]]),
    pa.array([[[1], [2]], [[1, 2]], [[1, 2], []], [[1, 2], None]]),
    pa.array([[0, 0], None, [None, 0], [0, None]], pa.list_(pa.int8(), 2)),
    pa.array([None, {"a": None, "b": None}, {"a": "x", "b": None}, {"a": None, "b": "x"}]),
    pa.array([[("k", 1)], [("k", None)], [], None], pa.map_(pa.string(), pa.int8())),
    pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 1]), pa.array([1, 1], pa.int8())]),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
]


def keys(*columns):
    return [tuple(key) for key in row_keys(columns, len(columns[0])).tolist()]


def check_slices(column):
    together = keys(column)
    assert [key for row in range(len(column)) for key in keys(column[row : row + 1])] == together
    for cut in range(len(column)):
        assert (key_of([pa.chunked_array([column[:cut], column[cut:]])]) == key_of([column])).all()
    return together


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_different_values_have_different_keys_and_slices_the_same(column):
    assert len(set(check_slices(column))) == len(column)
    assert len({key_of([column[row : row + 1]]).tobytes() for row in range(len(column))}) == len(column)


@pytest.mark.skipif(not PUBLIC_FILES.exists(), reason="needs Arrow's own test files")
@pytest.mark.parametrize("path", sorted(PUBLIC_FILES.glob("arrow/*.arrow_file")), ids=lambda path: path.stem)
def test_every_type_of_arrows_own_tests(path):
    for batch in pa.ipc.open_file(path).read_all().to_batches():
        for column in filter(len, batch.columns):
            check_slices(column)


def test_what_lies_under_a_null_does_not_count():
    valid = pa.array([True, False]).buffers()[1]
    for one, other in ([[1, 2], [1, 3]], [["a", "b"], ["a", "cd"]], [[[1], [2]], [[1], [3, 4]]]):
        hidden = [
            pa.Array.from_buffers(
                array.type, 2, [valid, *array.buffers()[1 : array.type.num_buffers]], children=children
            )
            for array in (pa.array(one), pa.array(other))
            for children in [[array.values] if array.type.num_fields else None]
        ]
        assert keys(hidden[0]) == keys(hidden[1])
        assert (key_of(hidden[:1]) == key_of(hidden[1:])).all()


def test_values_cannot_move_between_columns():
    for first, second in (
        [[1, 2], [2, 1]],
        [["a", "b"], ["b", "a"]],
        [["ab", "a"], ["", "b"]],
        [[None, ""], ["", None]],
    ):
        assert len(set(keys(pa.array(first), pa.array(second)))) == 2


def test_the_order_of_ordered_categories_counts():
    def ordered(names):
        return pa.DictionaryArray.from_arrays(pa.array([names.index("a")]), names, ordered=True)

    assert keys(ordered(["a", "b"])) != keys(ordered(["b", "a"]))
