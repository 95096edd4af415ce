"""Arrays, tensors and images."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers, returning, shards_of, slow
from PIL import Image

import mapper


def assert_same(found, expected):
    assert type(found) is np.ndarray
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(6,), (2, 3), slow((1, 2, 3))])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "uint64", "float16", "float32", "complex64", "datetime64[ms]", "U1"]
)
def test_arrays_come_back_with_their_dtype_and_shape(mapped, dtype, shape):
    array = np.arange(6).astype(dtype).reshape(shape)
    values = [array, None, array[..., :2], array.T]
    for found, expected in zip(mapped(*returning(*values))["v"], values, strict=True):
        assert found is None if expected is None else assert_same(found, expected) is None


def test_arrays_nest_in_dicts_and_lists(mapped):
    first, second = np.ones((2, 2), np.float32), np.zeros((3, 3), np.float32)
    result = mapped(*returning({"all": [first, second], "rate": 8}, {"all": [], "rate": 9}))
    assert_same(result[0]["v"]["all"][1], second)
    assert result[1]["v"] == {"all": [], "rate": 9}


def test_the_encoding_does_not_depend_on_the_shapes(mapped):
    same = mapped(*returning(np.ones((2, 2)), np.ones((2, 2)))).schema.field("v").type
    assert same == mapped(*returning(np.ones((2, 2)), np.ones((3, 3)))).schema.field("v").type
    assert same.extension_name == "arrow.variable_shape_tensor"
    assert mapped(*returning(np.ones(2))).schema.field("v").type == pa.large_list(pa.float64())


def test_an_image_sized_array_takes_its_own_size_on_disk(pool):
    result = pool.map(lambda row: {"v": np.full((1024, 1024, 3), row["x"], np.uint8)}, numbers(4))
    assert_same(result[3]["v"], np.full((1024, 1024, 3), 3, np.uint8))
    assert sum(path.stat().st_size for path in shards_of(result.path)) / 4 == pytest.approx(
        3 * 2**20, rel=0.01
    )


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_an_empty_array_adapts(mapped, shape, step):
    full = np.ones(shape, np.float32)
    found = list(mapped(*returning(*[np.array([]), [], full][::step]))["v"])[::step]
    assert [(one.dtype, one.ndim, one.size) for one in found] == [
        (np.float32, len(shape), size) for size in (0, 0, full.size)
    ]


@pytest.mark.parametrize(
    ("other", "words"),
    [(np.ones(2), "1-D float64"), (np.ones((2, 2), np.float32), "2-D float32"), ([1.0], "list")],
)
def test_a_columns_arrays_share_a_dtype_and_rank(refused, other, words):
    refused(*returning(np.ones(2, np.float32), other), "1-D float32 array at row 0", words)


def test_unusual_arrays_lose_nothing(mapped):
    result = mapped(
        lambda row: {
            "swapped": np.arange(3, dtype=">i4"),
            "masked": np.ma.masked_array([1, 2], [False, True]),
            "scalar": np.array(1.5, np.float32),
            "objects": np.array([1, None], object),
        },
        numbers(1),
    )
    assert_same(result[0]["swapped"], np.arange(3, dtype=np.int32))
    assert (result[0]["masked"], result[0]["objects"], result[0]["scalar"]) == ([1, None], [1, None], 1.5)
    assert result.schema.field("scalar").type == pa.float32()


def tensor_table():
    clouds = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    return clouds, pa.table({"x": range(4), "v": pa.FixedShapeTensorArray.from_numpy_ndarray(clouds)})


def test_arrays_given_to_the_function_are_writable_and_the_input_is_safe(mapped):
    clouds, table = tensor_table()

    def negate_odd(row):
        if row["v"].sum() and row["x"] % 2:
            np.negative(row["v"], out=row["v"])

    result = mapped(negate_odd, table)
    assert result.schema == table.schema
    assert_same(np.stack(result["v"]), clouds * np.array([1, -1, 1, -1], np.float32)[:, None, None])
    assert_same(clouds, tensor_table()[0])


@pytest.mark.parametrize(
    ("fn", "keeps"),
    [
        (lambda v: v + 1, True),
        (lambda v: v.astype(np.float64), False),
        (lambda v: v[: 1 + int(v[0, 0] > 0) * 2], False),
    ],
)
def test_a_fixed_shape_is_inherited_only_by_arrays_that_fit(mapped, fn, keeps):
    clouds, table = tensor_table()
    result = mapped(lambda row: {"v": fn(row["v"])}, table)
    assert (result.schema == table.schema) == keeps
    for found, cloud in zip(result["v"], clouds, strict=True):
        assert_same(found, fn(cloud))


def test_a_permuted_tensor_column_reads_and_writes_in_its_own_order(mapped):
    clouds = np.arange(48, dtype=np.int16).reshape(2, 2, 3, 4).transpose(0, 2, 3, 1)
    type_ = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=[1, 2, 0])
    column = type_.wrap_array(pa.FixedSizeListArray.from_arrays(pa.array(range(48), pa.int16()), 24))
    assert_same(mapper.load({"v": column})[1]["v"], clouds[1])
    assert_same(mapped(lambda row: {"v": row["v"] + 1}, {"v": column})[1]["v"], clouds[1] + 1)


def test_a_declared_tensor_takes_arrays_and_lists(mapped):
    type_ = pa.fixed_shape_tensor(pa.float32(), [2, 2])
    result = mapped(*returning(np.eye(2), [[1, 2], [3, 4]], None), schema={"v": type_})
    assert result.schema.field("v").type == type_
    assert_same(result[1]["v"], np.array([[1, 2], [3, 4]], np.float32))


def test_the_numpy_format_never_casts():
    table = pa.table(
        {
            "small": pa.array([1, 2], pa.int8()),
            "gaps": [2**60 + 1, None],
            "even": pa.array([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.float32()))),
            "ragged": [[1], [2, 3]],
            "text": ["a\0", "b"],
        }
    )
    batch = mapper.load(table).with_format("numpy")[:]
    assert_same(batch["small"], np.array([1, 2], np.int8))
    assert_same(batch["even"], np.array([[[1, 2]], [[3, 4]]], np.float32))
    assert batch["gaps"].tolist() == [2**60 + 1, None]
    assert [one.tolist() for one in batch["ragged"]] == [[1], [2, 3]]
    assert batch["text"].tolist() == ["a\0", "b"]


def test_a_batch_of_arrays_is_split_along_its_first_axis(mapped):
    clouds, table = tensor_table()
    result = mapped(
        lambda b: {"mean": b["v"].mean(axis=(1, 2)), "flipped": b["v"][:, ::-1]},
        table,
        batched=True,
        batch_size=3,
        format="numpy",
    )
    assert result.schema.field("mean").type == pa.float32()
    assert_same(result[3]["flipped"], clouds[3, ::-1])


def test_lists_given_as_arrays_may_be_changed_in_only_some_rows(mapped):
    table = pa.table({"v": pa.array([[1, 2], [3], [5]], pa.list_(pa.int32()))})
    result = mapped(lambda row: {"v": row["v"] * 2} if len(row["v"]) > 1 else {}, table, format="numpy")
    assert result.to_arrow() == pa.table({"v": pa.array([[2, 4], [3], [5]], pa.list_(pa.int32()))})


@pytest.mark.torch
def test_torch_tensors_go_in_and_come_back(make_pool):
    import torch

    clouds, table = tensor_table()

    def fn(row):
        row["v"].mul_(2)
        return {
            "half": row["v"].bfloat16(),
            "grad": row["v"].clone().requires_grad_().T,
            "sum": row["v"].sum(),
            "i": row["x"] + 1,
        }

    result = make_pool(shard_size=2).map(fn, mapper.load(table).with_format("torch"))
    assert torch.equal(result[:]["v"], torch.from_numpy(clouds * 2))
    plain = result.with_format(None)[1]
    assert_same(plain["half"], clouds[1] * 2)
    assert_same(plain["grad"], clouds[1].T * 2)
    assert (result.schema.field("sum").type, plain["sum"], plain["i"]) == (pa.float32(), 102.0, 2)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_images_come_back_as_images(mapped, mode):
    def make(row):
        return {"v": [Image.radial_gradient("L").resize((9, 7)).convert(mode), None]}

    found, missing = mapped(make, numbers(2))[1]["v"]
    expected = make(None)["v"][0]
    assert (found.mode, found.size, found.tobytes(), missing) == (mode, (9, 7), expected.tobytes(), None)


def hugging_face_images():
    buffer = io.BytesIO()
    Image.new("RGB", (4, 2), "red").save(buffer, "JPEG")
    images = [{"bytes": buffer.getvalue(), "path": "red.jpg"}] * 2 + [
        {"bytes": b"not an image", "path": None}
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
    return pa.table({"x": range(3), "image": images}, metadata=metadata)


def test_hugging_face_images_decode_on_first_touch_and_keep_their_bytes(mapped):
    table = hugging_face_images()
    result = mapped(lambda row: {"width": row["image"].width if row["x"] < 2 else None}, table)
    assert result["width"] == [4, 4, None]
    assert result.to_arrow().select(["x", "image"]).equals(table, check_metadata=True)


def test_an_image_changed_in_place_is_stored_under_the_same_feature(mapped):
    table = hugging_face_images()[:2]
    result = mapped(lambda row: row["image"].thumbnail((2, 2)) if row["x"] else None, table)
    assert [image.size for image in result["image"]] == [(4, 2), (2, 1)]
    assert result.schema.equals(table.schema, check_metadata=True)
