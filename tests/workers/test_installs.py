"""Workers run the coordinator's copy of this project, and leave the user's names alone."""

import json
import os
import shutil
import time

import pytest
from helpers import REPOSITORY, numbers

import mapper
from mapper_workers.shipping.contents import content_of


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_resume_does_not_import_the_install_that_began_the_job(make_pool, tmp_path, start_method):
    def fn(row):
        import sys

        (tmp_path / "go").stat()
        return {"files": [sys.modules[name].__file__ for name in ("mapper", "mapper_workers")]}

    with pytest.raises(mapper.MapError) as caught:
        make_pool().map(fn, numbers(1))
    older = tmp_path / "older"
    shutil.copytree(REPOSITORY / "mapper", older / "mapper")
    shutil.copytree(REPOSITORY / "workers", older, dirs_exist_ok=True)
    job = json.loads((path := caught.value.path / "_mapper/job.json").read_text())
    path.write_text(json.dumps({**job, "import_path": [str(older), *job["import_path"]]}))
    (tmp_path / "go").touch()
    files = make_pool(start_method=start_method).resume(caught.value.path)[0]["files"]
    assert files == [str(REPOSITORY / name / "__init__.py") for name in ("mapper", "workers/mapper_workers")]


def test_a_users_own_workers_module_is_theirs(scripts):
    scripts.write("workers.py", "def double(x): return 2 * x")
    source = """
        import mapper
        def fn(row):
            import workers
            return {"y": workers.double(row["x"])}
        print(mapper.Pool(workers=1).map(fn, {"x": [4]})[0]["y"])
    """
    assert scripts.run(source).stdout == "8\n"


def test_one_process_sees_each_edit_of_a_source_that_the_installer_hashed(scripts, monkeypatch):
    os.utime(source := scripts.write("site-packages/edited/__init__.py", "STEP = 1"), (0, 0))
    scripts.write("site-packages/edited-1.0.dist-info/RECORD", "edited/__init__.py,sha256=first,1")
    monkeypatch.syspath_prepend(scripts.folder / "site-packages")
    digests = [content_of("edited"), content_of("edited")]
    for later, step in enumerate((2, 3, 2), start=1):
        source.write_text(f"STEP = {step}")
        os.utime(source, (time.time() + later,) * 2)
        digests.append(content_of("edited"))
    assert [digests.index(one) for one in digests] == [0, 0, 2, 3, 2]
