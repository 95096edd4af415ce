"""Addresses that fsspec serves: a web server and Google Cloud Storage's emulator, both on loopback."""

import io
import os
import pickle
import secrets
import socket
import subprocess
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, slow, wait_until
from media import picture, tar, widths

import mapper
from mapper.cli import main

TABLE = pa.table({"x": range(50), "blob": [np.random.default_rng(x).bytes(50_000) for x in range(50)]})


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=10)
    return buffer.getvalue()


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["full", slow("no ranges"), "bare"])
def test_files_on_a_web_server(site, make_pool, kind):
    site.gives_ranges, site.gives_tags = kind == "full", kind != "bare"
    site.files = {
        "t.parquet": parquet(TABLE),
        "a.csv": b"x\n1\n",
        "a.png": picture(None, 3),
        "a.tar": tar(None, [("a.png", picture())]),
    }
    data, pool = mapper.load(f"{site.url}/t.parquet"), make_pool(workers=2 * (kind != "bare"))
    assert kind != "full" or sum(size for *_, size in site.log) < len(site.files["t.parquet"]) / 2
    assert pool.map(lambda row: {"n": len(row["blob"])}, data).remove_columns("n").to_arrow().equals(TABLE)
    assert (widths(mapper.load(f"{site.url}/a.png")), widths(mapper.load(f"{site.url}/a.tar"), "png")) == (
        [3],
        [1],
    )
    for value in (1, 2):
        site.files["a.csv"] = b"x\n%d\n" % value
        assert pool.map(lambda row: None, [f"{site.url}/a.csv?download=true"] * 2)["x"] == [value] * 2
    site.files["t.parquet"] = parquet(TABLE[::-1])
    with pytest.raises(mapper.InputError, match=r"t\.parquet has changed"):
        pool.map(lambda row: None, data)


@pytest.mark.cluster
def test_a_refusal_is_not_taken_for_a_missing_file(site):
    with pytest.raises(mapper.InputError, match="no file or folder"):
        mapper.load(f"{site.url}/*.csv")
    site.status = 403
    with pytest.raises(mapper.InputError, match="HTTP 403"):
        mapper.load(f"{site.url}/a.csv")


def test_addresses_that_cannot_be_used_are_refused_before_any_request(make_pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setattr(socket.socket, "connect", None)
    for address, cause in {
        "http://me:hunter2@127.0.0.1/a.csv": "password",
        "http://127.0.0.1/a.csv?X-Amz-Signature=hunter2": "signature",
        "ftp://me:hunter2@127.0.0.1/a.csv": "password",
        "gs://bucket/a.csv": "pip install gcsfs",
        "nowhere://a.csv": "no store is known",
        "zip://a.csv::b.zip": "chain",
    }.items():
        with pytest.raises(mapper.InputError, match=cause) as caught:
            mapper.load(address)
        assert "hunter2" not in str(caught.value)
    for output, cause in {"http://127.0.0.1/out": "only be read", "memory://out": "workers=0"}.items():
        with pytest.raises(ValueError, match=cause):
            make_pool().map(lambda row: None, numbers(1), output=output)


@pytest.fixture(scope="module")
def gcs(_loopback_only):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "-H",
        "127.0.0.1",
        f"--port={port}",
        "-M",
        "-q",
    ]

    def is_up():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with (
        subprocess.Popen([*command, "--default-bucket=bucket"]) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        # Or else gcsfs would look for credentials, and ask a second service what kind of bucket it is.
        patch.setenv("FSSPEC_GS", '{"token": "anon"}')
        patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        try:
            wait_until(is_up)
            yield "gs://bucket"
        finally:
            server.kill()


@pytest.fixture(
    params=[
        "memory",
        slow("local"),
        pytest.param("gs", marks=pytest.mark.cluster),
        pytest.param("s3", marks=[pytest.mark.cluster, pytest.mark.slow]),
    ]
)
def store(request, tmp_path):
    """An empty folder's address, and a way to put a file there."""
    if request.param == "s3":
        s3, bucket = request.getfixturevalue("s3"), request.getfixturevalue("bucket")
        return f"s3://{bucket}", lambda name, data: s3.put(bucket, {name: data})
    root = request.getfixturevalue("gcs") if request.param == "gs" else f"{request.param}://{tmp_path}"
    root = f"{root}/{secrets.token_hex(4)}"

    def put(name, data):
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(data)

    return root, put


def test_a_store_gives_tables_media_and_tars_and_takes_an_output(store, make_pool, calls, tmp_path):
    def fn(row):
        assert row["image"].width != 2 or os.path.exists(tmp_path / "fixed")
        calls.add(row["image"].width)
        return {"width": row["image"].width}

    (root, put), names = store, ["cat/1.png", "cat/2.png", "dog/3.png"]
    pool = make_pool(workers=int(root.startswith(("gs", "s3"))))
    for width, name in enumerate(names, 1):
        put(f"pets/{name}", picture(None, width))
    put("tables/part=1/t.parquet", parquet(TABLE.select(["x"])))
    put("tars/a.tar", tar(None, [("a.png", picture(None, 4))]))
    assert (
        mapper.load(f"{root}/tables/**/*.parquet")[49]
        == mapper.load(f"{root}/tables")[49]
        == {"x": 49, "part": 1}
    )
    assert widths(pickle.loads(pickle.dumps(mapper.load(f"{root}/tars"))), "png") == [4]
    data = mapper.load(f"{root}/pets")
    with pytest.raises(mapper.MapError):
        pool.map(fn, data, output=f"{root}/out", on_error="defer")
    (tmp_path / "fixed").touch()
    result = pool.map(fn, f"{root}/pets", output=f"{root}/out")
    assert (result.path, result["label"], calls.seen(), main(["verify", result.path])) == (
        f"{root}/out",
        [0, 0, 1],
        [1, 3, 2],
        0,
    )
    result.to_parquet(f"{root}/t.parquet")
    put("pets/cat/1.png", picture(None, 500))
    with pytest.raises(mapper.InputError, match=r"cat/1\.png has changed"):
        data[0]
    assert widths(mapper.load(f"{root}/out")) == widths(mapper.load(f"{root}/t.parquet")) == [1, 2, 3]
