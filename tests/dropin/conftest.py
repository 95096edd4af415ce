import os
from pathlib import Path

import datasets
import pytest

import mapper


@pytest.fixture
def patched():
    """Tests share one cache, and so one pool. Gives that cache."""
    datasets.disable_progress_bars()
    mapper.patch_datasets()
    yield Path(os.environ["MAPPER_CACHE_DIR"])
    mapper.unpatch_datasets()
    datasets.enable_progress_bars()
    datasets.enable_caching()


@pytest.fixture
def saved(tmp_path):
    """Twelve rows in files."""
    rows = {"x": list(range(12)), "text": list("abcdefghijkl")}
    datasets.Dataset.from_dict(rows, split="train").save_to_disk(tmp_path / "saved")
    return datasets.load_from_disk(tmp_path / "saved")
