"""Workers run the coordinator's copy of this project, and leave the user's names alone."""

import json
import shutil

import pytest
from helpers import REPOSITORY, numbers

import mapper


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
