import os

import hypothesis
import pytest
from helpers import Calls, Scripts

import mapper

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _isolated_settings(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("MAPPER_")]:
        del os.environ[name]
    os.environ["MAPPER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # A pool starts a new template when the environment changes, which this variable does for every test.
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.fixture
def make_pool(tmp_path):
    """Pools with a cache of this test's own."""
    pools = []

    def make(**settings):
        pools.append(
            mapper.Pool(**{"workers": 2, "progress": False, "cache_dir": tmp_path / "cache", **settings})
        )
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture(scope="session")
def shardings(_isolated_settings):
    """Two real workers with one row a shard; then in this process, all rows together and two a shard."""
    settings = [
        {"workers": 2, "shard_size": 1},
        {"workers": 0, "shard_size": 10**6},
        {"workers": 0, "shard_size": 2},
    ]
    pools = [mapper.Pool(progress=False, durable=False, **one) for one in settings]
    yield pools
    for pool in pools:
        pool.close()


@pytest.fixture(scope="session")
def mapped(shardings):
    """Maps under every sharding, checks that the results are the same, and returns one."""

    def run(fn, data, method="map", **options):
        data = mapper.load(data)
        results = [getattr(pool, method)(fn, data, cache=False, **options) for pool in shardings[:1]]
        tables = [results[0].to_arrow()]
        for pool in shardings[1:]:
            results.append(getattr(pool, method)(fn, data, cache=False, **options))
            tables.append(results[-1].to_arrow())
            assert tables[-1].schema.equals(tables[0].schema, check_metadata=True)
            assert repr(tables[-1].to_pylist()) == repr(tables[0].to_pylist())
        tables[-1].validate()
        return results[-1]

    return run


@pytest.fixture(scope="session")
def refused(shardings):
    """Checks that a map is a SchemaError under every sharding, with these words in its message."""

    def run(fn, data, *words, **options):
        for pool in shardings:
            with pytest.raises(mapper.SchemaError) as caught:
                pool.map(fn, data, cache=False, **options)
            assert [word for word in words if word not in str(caught.value)] == [], str(caught.value)

    return run


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls.log")


@pytest.fixture
def scripts(tmp_path):
    runner = Scripts(tmp_path)
    yield runner
    runner.kill_all()
