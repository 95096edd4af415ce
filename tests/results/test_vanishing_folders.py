"""Nothing fails or is lost when another process removes an empty folder that was just made."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from helpers import numbers

import mapper
from mapper.results import layout
from mapper.results.health import report_damage, reported

TAKE_TURNS = """
    import contextlib, sys
    from pathlib import Path
    from mapper.fs import locks
    from mapper.results.layout import Layout

    locks.POLL_SECONDS = 0
    count = Path("count")
    print(flush=True)
    sys.stdin.read()
    for _ in range(200):
        with Layout(Path("out")).locked(lambda: None):
            count.write_text(str(int(count.read_text()) + 1))
        with contextlib.suppress(OSError):
            Path("out").rmdir()
"""


def test_writers_that_come_and_go_each_get_the_lock_alone(scripts, tmp_path):
    (tmp_path / "count").write_text("0")
    script, (gate, opener) = scripts.write("turns.py", TAKE_TURNS), os.pipe()
    writers = [scripts.start(script, stdin=gate) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    os.close(gate)
    os.close(opener)
    assert [writer.communicate(timeout=60)[1] for writer in writers] == [""] * 3
    assert (tmp_path / "count").read_text() == "600"


@pytest.fixture
def remove_once(monkeypatch):
    """Has the folders of some name removed right after they are first made. Gives a list of those."""

    def arrange(name):
        mkdir, removed = Path.mkdir, []

        def make_and_lose(folder, *arguments, **options):
            mkdir(folder, *arguments, **options)
            if folder.name == name and folder not in removed:
                with contextlib.suppress(OSError):
                    folder.rmdir()
                    removed.append(folder)

        monkeypatch.setattr(Path, "mkdir", make_and_lose)
        return removed

    return arrange


@pytest.mark.parametrize(
    "name", [layout.WORK_NAME, layout.ANNEXES_NAME, layout.ANSWERS_NAME, layout.COPIES_NAME]
)
def test_a_job_keeps_all_that_it_would_have(make_pool, tmp_path, remove_once, name):
    def files_after_job(cache):
        result = make_pool(workers=0, cache_dir=cache).map(lambda row: {"y": row["x"] * 2}, numbers(3))
        assert result["y"] == [0, 2, 4]
        return sorted(path.relative_to(cache).parts[0] for path in cache.rglob("*") if path.is_file())

    undisturbed, removed = files_after_job(tmp_path / "calm"), remove_once(name)
    assert files_after_job(tmp_path / "busy") == undisturbed
    assert removed


def test_layers_are_set_aside_all_the_same(make_pool, tmp_path, remove_once):
    result = make_pool(workers=0).map(lambda row: {"y": row["x"] * 2}, numbers(3))
    shutil.rmtree(tmp_path / "cache" / layout.ANNEXES_NAME)
    removed = remove_once(layout.ANNEXES_NAME)
    assert mapper.load(result.path)["y"] == result["y"] == [0, 2, 4]
    assert removed


def test_word_of_damage_is_left_all_the_same(tmp_path, remove_once):
    removed = remove_once(layout.WORK_NAME)
    report_damage(layout.Layout(tmp_path), ["a"])
    assert reported(layout.Layout(tmp_path)) == {"a"}
    assert removed


@pytest.mark.parametrize("obstacle", ["file", "broken link", "/proc"])
def test_a_folder_that_can_never_be_made_is_an_error_and_no_wait(make_pool, tmp_path, obstacle):
    output = tmp_path / "out"
    if obstacle == "file":
        output.mkdir()
        (output / layout.WORK_NAME).touch()
    elif obstacle == "broken link":
        output.symlink_to("unmounted")
    else:
        output = Path("/proc/out")  # Linux answers that it is missing, as if it had just been removed.
    with pytest.raises(mapper.OutputError, match="cannot write to"):
        make_pool(workers=0).map(lambda row: row, numbers(3), output=output)
