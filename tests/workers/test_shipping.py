"""The code that runs is the code in the caller's memory at the call."""

import pytest
from helpers import slow

START = """
    import importlib, pathlib, mapper
    pool = mapper.Pool(workers=1, shard_size=1, start_method={!r}, progress=False)
    def show(fn):
        print(list(pool.map(fn, {{"x": [0, 1]}})["y"]))
    def edit(name, text):
        pathlib.Path(name).write_text(text)
"""


@pytest.mark.parametrize("start_method", ["fork", slow("spawn")])
def test_an_edit_on_disk_counts_only_once_the_caller_has_loaded_it(scripts, start_method):
    scripts.write("helper.py", "def step(x): return x + 1")
    done = scripts.run(
        START.format(start_method)
        + """
    import helper
    edit("helper.py", "def step(x): return x + 10")
    def inside(row):
        from helper import step
        return {"y": step(row["x"])}
    for _ in range(2):
        show(lambda row: {"y": helper.step(row["x"])})
        show(inside)
        show(lambda row, name="step": {"y": getattr(helper, name)(row["x"])})
        importlib.reload(helper)
    """
    )
    assert done.stdout == "[1, 2]\n" * 3 + "[10, 11]\n" * 3


def test_state_set_on_a_module_is_shipped_and_shared_among_its_functions(scripts):
    scripts.write("app/__init__.py", "")
    scripts.write(
        "app/state.py",
        """
        SCALE, COUNT = 1, 0
        def bump():
            global COUNT
            COUNT += 1
        def rarely_used():
            return 7
    """,
    )
    scripts.write("app/late.py", "from .state import rarely_used")
    done = scripts.run(
        START.format("auto")
        + """
    import app.state
    app.state.SCALE = 100
    def fn(row):
        app.state.bump()
        return {"y": app.state.COUNT * app.state.SCALE + importlib.import_module("app.late").rarely_used()}
    show(fn)
    """
    )
    assert done.stdout == "[107, 107]\n"


@pytest.mark.parametrize("importing", ["import late", "late = importlib.import_module('late')"])
def test_a_module_edited_during_the_job_never_mixes_versions(scripts, importing):
    scripts.write("late.py", "STEP = 1")
    done = scripts.run(
        START.format("auto")
        + f"""
    def fn(row):
        try:
            {importing}
        except Exception:
            return {{"y": -1}}
        edit("late.py", "STEP = 2")
        return {{"y": late.STEP}}
    try:
        pool.map(fn, {{"x": [0, 1]}}, on_error="skip")
    except mapper.MapError as error:
        print("late.py was edited" in str(error), error.failures)
    """
    )
    assert done.stdout == "True []\n"


def test_closures_partials_methods_and_submodules_ship(scripts):
    done = scripts.run(
        START.format("auto")
        + """
    import abc, collections, contextlib, functools, xml.dom.minidom
    def make():
        total = 0
        def add(x):
            nonlocal total
            total += x
        def factorial(n):
            return n * factorial(n - 1) if n else 1
        return lambda row: (add(row["x"] + 3), {"y": factorial(total)})[1]
    Point = collections.namedtuple("Point", "x")
    class Base(abc.ABC):
        __slots__ = ("k",)
        @abc.abstractmethod
        def run(self, row): ...
    class Tool(Base):
        def __init__(self):
            super().__init__()
            self.k = 2
        @property
        def double(self): return 2 * self.k
        @classmethod
        def one(cls): return Point(1).x
        def run(self, row, plus=0): return {"y": row["x"] * self.double + self.one() + plus}
    @functools.singledispatch
    def describe(value): return 0
    @describe.register
    def _(value: int): return value + 5
    @contextlib.contextmanager
    def seven():
        yield 7
    def managed(row):
        with seven() as value:
            return {"y": value + describe(row["x"])}
    show(make())
    show(functools.partial(Tool().run, plus=10))
    show(managed)
    show(lambda row: {"y": xml.dom.minidom.parseString("<a/>").documentElement.tagName})
    """
    )
    assert done.stdout == "[6, 24]\n[11, 15]\n[12, 13]\n['a', 'a']\n"
    assert (done.stderr.count("Warning"), "the function changes 'total'" in done.stderr) == (1, True)


def test_jobs_that_read_a_module_in_several_threads_do_not_disturb_each_other(scripts):
    scripts.write("long.py", "".join(f"def f{n}(x): return [x + {n}]\n" for n in range(300)))
    source = """
    import gc, time, warnings, mapper
    from concurrent.futures import ThreadPoolExecutor

    def fn(row):
        import long
        return {"y": long.f1(row["x"])}

    with mapper.Pool(workers=1) as pool, ThreadPoolExecutor(4) as threads:
        pool.map(fn, {"x": [9]})
        filters = list(warnings.filters)
        gc.callbacks.append(lambda *_: time.sleep(0.001))  # Lets another thread in, as a finalizer may.
        print(list(threads.map(lambda x: pool.map(fn, {"x": [x]})[0]["y"], range(4))))
        print(warnings.filters == filters)
    """
    assert scripts.run(source).stdout == "[[1], [2], [3], [4]]\nTrue\n"
