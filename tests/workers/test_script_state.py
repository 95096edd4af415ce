"""A worker gives what a plain loop in the caller gives, or the user is told why not."""

import itertools
import json
import sys
import warnings

import pytest
from helpers import numbers, slow

from mapper.compute import chunks

COMPARE = """
    import json, sys, warnings, mapper
    warnings.simplefilter("error", UserWarning)
    pool = mapper.Pool(workers=1, progress=False, durable=False)
    def compare(fn, **options):
        '''The pool goes first: the loop may import what the workers were to find on disk.'''
        found = pool.map(fn, {"x": [1]}, **options)[0]["y"]
        print(json.dumps([found, fn({"x": 1})["y"]]))
"""


def compared(scripts, source, **options):
    pairs = list(map(json.loads, scripts.run(COMPARE + source, **options).stdout.splitlines()))
    assert [found for found, _ in pairs] == [expected for _, expected in pairs]
    return [found for found, _ in pairs]


@pytest.mark.slow
def test_a_setting_on_pillow_does_not_stop_a_machine_that_lacks_it(scripts):
    source = """
    import os, mapper
    from PIL import ImageFile
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    mapper.Pool(workers=1).map(lambda row: {"y": 2 // os.path.exists("fixed")}, {"x": [1]}, output="out")
    """
    assert "ZeroDivisionError" in scripts.run(source, code=1).stderr
    scripts.write("fixed", "")
    hiding = scripts.write("bare/sitecustomize.py", "import sys; sys.modules['PIL'] = None").parent
    resume = "import mapper; print(mapper.Pool(workers=1).resume('out')[0])"
    assert scripts.run(resume, env={"PYTHONPATH": str(hiding)}).stdout == "{'x': 1, 'y': 2}\n"


def test_settings_on_libraries_are_carried_and_count(scripts):
    scripts.write(
        "site-packages/fancy.py", "SIZE = 1\nNAMES = []\nclass Factory: seed = 0\ndef step(): return 1"
    )
    scripts.write(
        "switch.py", "def on():\n    from PIL import ImageFile\n    ImageFile.LOAD_TRUNCATED_IMAGES = True"
    )
    source = """
    import decimal, io, fancy, numpy as np, switch
    from fancy import Factory
    from PIL import Image
    Image.effect_noise((99, 99), 50).save(jpeg := io.BytesIO(), "JPEG")
    def opens(row, cut=jpeg.getvalue()[:2000]):
        try:
            return {"y": bool(Image.open(io.BytesIO(cut)).load())}
        except OSError:
            return {"y": False}
    def library(row):
        import fancy
        return {"y": [fancy.SIZE, len(fancy.NAMES), fancy.Factory.seed, fancy.step()]}
    third = lambda row: {"y": str(decimal.Decimal(row["x"]) / 3) + str(np.array([1 / 3]))}
    for fn in (opens, library, third):
        compare(fn)
    switch.on()
    fancy.SIZE = 2
    fancy.NAMES.append("a")
    Factory.seed = 3
    fancy.step = lambda: 4
    decimal.getcontext().prec = 2
    np.set_printoptions(precision=1)
    for fn in (opens, library, third):
        compare(fn)
    print(json.dumps([mapper.Pool(workers=0).submit(third, {"x": [2]}).result()[0]["y"], "0.67[0.3]"]))
    """
    found = compared(scripts, source, env={"PYTHONPATH": "site-packages"})
    assert found[:2] + found[3:6] == [False, [1, 0, 0, 1], True, [2, 1, 3, 4], "0.33[0.3]"]


def test_a_folder_that_is_only_named_like_an_installed_one_is_searched_for_settings(scripts):
    scripts.write("site-packages/fancy.py", "SIZE = 1")
    scripts.write("our-packages/switch.py", "import fancy\nfancy.SIZE = 2")
    source = """
    import fancy, switch
    compare(lambda row: {"y": fancy.SIZE})
    """
    assert compared(scripts, source, env={"PYTHONPATH": "site-packages:our-packages"}) == [2]


def test_a_setting_on_a_library_that_the_function_cannot_reach_does_not_count(scripts):
    for name, needs in (("inner", ""), ("outer", "Requires-Dist: inner>=1"), ("apart", "")):
        scripts.write(f"site-packages/{name}-1.dist-info/METADATA", needs)
        scripts.write(f"site-packages/{name}.py", "import inner\nSIZE = 1\ndef size(): return inner.SIZE")
    source = """
    import apart, inner, outer, threading
    fn = lambda row: {"y": outer.size()}
    first = pool.map(fn, {"x": [1]}).path
    apart.SIZE = 5
    assert pool.map(fn, {"x": [1]}).path == first
    inner.SIZE = 2
    compare(fn)
    inner.LOCK = threading.Lock()
    try:
        pool.map(fn, {"x": [2]})
    except UserWarning as warning:
        print(json.dumps(["inner.LOCK" in str(warning) and "setup=" in str(warning), True]))
    """
    assert compared(scripts, source, env={"PYTHONPATH": "site-packages"}) == [2, True]


def test_a_callback_on_the_callers_collector_stays_with_the_caller(scripts):
    source = """
    import gc
    fn = lambda row: {"y": len(gc.callbacks)}
    first = pool.map(fn, {"x": [1]})
    phases = []
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    gc.collect()
    print(json.dumps([str(pool.map(fn, {"x": [1]}).path), str(first.path)]))
    print(json.dumps([pool.map(fn, {"x": [2]})[0]["y"], first[0]["y"]]))
    """
    assert len(compared(scripts, source)) == 2


@pytest.mark.torch
@pytest.mark.slow
def test_torch_s_grad_mode_and_default_dtype(scripts):
    source = """
    import torch
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    model = torch.nn.Linear(1, 1)
    fn = lambda row: {"y": str(model(torch.ones(1)).numpy().dtype)}
    async def waiting(row):
        return fn(row)
    compare(fn)
    print(json.dumps([pool.map(waiting, {"x": [1]})[0]["y"], "float64"]))
    """
    assert compared(scripts, source) == ["float64"] * 2


def test_a_module_imported_inside_the_function_sees_what_the_script_set(scripts):
    scripts.write(
        "config.py",
        "import threading\nSIZE, OTHER, LOCK, OPTIONS = 128, 1, threading.Lock(), {}\ndef area(): return SIZE**2",
    )
    helpers = {
        "dotted": "import config\ndef size():\n    with config.LOCK: return config.SIZE",
        "named": "from config import SIZE, OPTIONS\ndef size(): return SIZE + OPTIONS['more']",
        "starred": "from config import *\ndef size():\n    with LOCK: return SIZE * OTHER",
        "through": "import config\ndef size(): return config.area()",
    }
    source = (
        "\n    import config, importlib\n    config.SIZE = int(sys.argv[1])\n    config.OPTIONS['more'] = 1\n"
    )
    for name, code in helpers.items():
        scripts.write(f"{name}.py", code)
        source += f"    def fn(row):\n        import {name}\n        return {{'y': {name}.size()}}\n    compare(fn)\n"
    scripts.write("by_name.py", helpers["dotted"])
    source += "    compare(lambda row: {'y': importlib.import_module('by_name').size()})\n"
    assert compared(scripts, source.replace("sys.argv[1]", "512")) == [512, 513, 512, 512**2, 512]
    assert compared(scripts, source.replace("sys.argv[1]", "2")) == [2, 3, 2, 4, 2]


@pytest.mark.slow
def test_a_module_imported_under_a_computed_name_counts(scripts):
    source = """
    import importlib
    compare(lambda row: {"y": importlib.import_module(f"plugin{row['x']}").STEP})
    """
    for step in (1, 22):
        scripts.write("plugin1.py", f"STEP = {step}")
        assert compared(scripts, source) == [step]


def test_a_package_counts_by_what_it_holds(scripts):
    scripts.write("site-packages/own-1.0.dist-info/RECORD", "own/__init__.py,sha256=first,1\nown/steps.py,,")
    scripts.write("site-packages/own/__init__.py", "from .steps import step")
    scripts.write("site-packages/own/steps.py", "def step(): return 1")
    source = """
    import os, pathlib, own
    def run():
        result = pool.map(lambda row: {"y": own.step()}, {"x": [1]})
        return [result[0]["y"], result.path.name]
    first = run()
    pathlib.Path(own.steps.__file__).write_text("def step(): return 22")
    second = run()
    os.utime(own.steps.__file__)
    os.utime(own.__file__)
    print(json.dumps([first[0], second[0], second == run()]))
    """
    assert json.loads(scripts.run(COMPARE + source, env={"PYTHONPATH": "site-packages"}).stdout) == [
        1,
        22,
        True,
    ]


def test_a_pickle_inside_a_captured_object_counts_by_its_contents_and_not_their_order(scripts):
    scripts.write(
        "site-packages/words.py",
        """
        import functools, operator, pickle
        class Vocabulary:
            def __init__(self, data):
                self.has = pickle.loads(data)
            def __reduce__(self):
                return Vocabulary, (pickle.dumps(self.has),)
        def of(*words):
            return Vocabulary(pickle.dumps(functools.partial(operator.contains, set(words))))
        """,
    )
    source = """
        import mapper, words
        pool = mapper.Pool(workers=0)
        for last in "yz":
            vocabulary = words.of(*"abcdefgh", last)
            print(pool.map(lambda row: print("called") or {"y": vocabulary.has("z")}, {"x": [0]})[0]["y"])
    """
    runs = [scripts.run(source, env={"PYTHONPATH": "site-packages", "PYTHONHASHSEED": seed}) for seed in "12"]
    assert [run.stdout.split() for run in runs] == [["called", "False", "called", "True"], ["False", "True"]]


@pytest.mark.slow
def test_a_spacy_pipeline_is_found_again_under_another_hash_seed(scripts):
    source = """
        import mapper, spacy
        nlp = spacy.blank("en")
        fn = lambda row: print("called") or {"y": len(nlp("It's so."))}
        print(mapper.Pool(workers=1).map(fn, {"x": [0]})[0]["y"])
    """
    assert [scripts.run(source, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"] == [
        "called\n4\n",
        "4\n",
    ]


@pytest.mark.slow
@pytest.mark.torch
def test_a_saved_model_whose_weights_alone_are_replaced(scripts):
    source = """
        import os, mapper, torch
        from transformers import AutoModel, BertConfig, BertModel
        config = BertConfig(vocab_size=5, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        class Embed:
            def __init__(self):
                self.model = AutoModel.from_pretrained("models/" + "tiny")
            def __call__(self, row):
                print("called")
                return {"v": self.model(torch.tensor([[1]]))[0].sum(1)[0, 0].item()}
        with mapper.Pool(workers=1, progress=False) as pool:
            for folder in ("models/tiny", None, "other"):
                if folder:
                    BertModel(config).save_pretrained(folder)
                    os.replace(f"{folder}/model.safetensors", "models/tiny/model.safetensors")
                print(pool.map(Embed, {"x": [0]})[0]["v"])
    """
    called, first, again, called_again, second = scripts.run(source).stdout.split()
    assert (called, called_again, first == again != second) == ("called", "called", True)


@pytest.mark.slow
def test_compiled_code_that_takes_the_row(scripts):
    source = """
    import orjson, pyarrow as pa, yaml
    def encode(value):
        return orjson.dumps(value).decode()
    def tidy(row):
        row["z"] = 1
        return row
    def lazily(row):
        import orjson as late
        return {"y": late.dumps({"row": row}).decode()}
    compare(lambda row: {"y": encode(row)})
    compare(lambda row: {"y": encode(tidy(row))})
    compare(lazily)
    compare(lambda row: {"y": pa.array([row]).to_pylist()})
    compare(lambda row: {"y": yaml.safe_dump(row) + yaml.dump(row)}, remove_columns="x")
    batches = pool.map(lambda batch: {"y": [encode(batch)]}, {"x": [1]}, batched=True)
    print(json.dumps([batches[0]["y"], '{"x":[1]}']))
    """
    assert len(compared(scripts, source)) == 6


def test_a_row_stays_lazy_where_the_function_only_indexes_it(make_pool, monkeypatch):
    def first(record):
        return record["x"]

    class Reader:
        def read(self, record):
            return first(record) + len(record)

        def __call__(self, row):
            return {"y": self.read(row) + row.get("x") + ("z" in row)}

    decoded = []
    monkeypatch.setattr(chunks, "decode", lambda array, *_: decoded.append(array.type) or array.to_pylist())
    assert make_pool(workers=0).map(Reader, {"x": [1], "unread": ["a"]})["y"] == [4]
    assert decoded == ["int64"]


def test_loguru_s_sinks_get_the_workers_lines(scripts):
    source = """
    from loguru import logger
    logger.add("run.log", format="{level} {function} {extra} {message}")
    bound = logger.bind(step=2)
    def fn(row):
        bound.warning("row {} of {{x}}", row["x"])
    pool.map(fn, {"x": [7]})
    """
    scripts.run(COMPARE + source)
    assert (scripts.folder / "run.log").read_text() == "WARNING fn {'step': 2} row 7 of {x}\n"


@pytest.mark.parametrize("method", ["spawn", slow("forkserver")])
def test_the_function_may_start_a_pool_of_its_own_on_a_helper_of_the_script(scripts, method):
    source = f"""
        import multiprocessing, mapper
        OFFSET = 10
        def helper(x):
            return x + OFFSET
        def fn(row):
            with multiprocessing.get_context({method!r}).Pool(1) as inner:
                return {{"y": inner.map(helper, [row["x"]])}}
        print(mapper.Pool(workers=1).map(fn, {{"x": [1]}}, timeout=60)[0]["y"])
    """
    assert scripts.run(source).stdout == "[11]\n"


def test_state_that_is_not_carried_points_to_setup(scripts):
    source = """
    import codecs, mimetypes, numpy as np, csv
    def register():
        codecs.register(lambda name: codecs.lookup("utf-8") if name == "mine" else None)
        mimetypes.add_type("text/mine", ".mine")
    register()
    np.set_printoptions(precision=3)
    csv.register_dialect("unused")
    fn = lambda row: {"y": len("é".encode("mine"))}
    guess = lambda row: {"y": mimetypes.guess_type("a.mine")[0] + np.str_("")}
    ways = (fn, mapper.MapError, "LookupError"), (guess, UserWarning, "with mimetypes.add_type() does")
    for one, kind, words in ways:
        try:
            pool.map(one, {"x": [1]})
        except kind as error:
            print(json.dumps([words in str(error) and "setup=" in str(error), True]))
        compare(one, setup=register)
    """
    assert compared(scripts, source) == [True, 2, True, "text/mine"]


@pytest.mark.slow
def test_limits_image_plugins_and_warnings_that_are_errors(scripts):
    source = """
    import io
    from PIL import Image, ImageFile
    class Dot(ImageFile.ImageFile):
        format = "DOT"
        def _open(self):
            self._mode, self._size = "L", (1, 1)
    Image.new("L", (4, 4)).save(png := io.BytesIO(), "PNG")
    def fn(row, files=(b"DOT", png.getvalue())):
        def width(data):
            try:
                return Image.open(io.BytesIO(data)).width
            except (OSError, Warning):
                return 0
        return {"y": list(map(width, files))}
    Image.MAX_IMAGE_PIXELS = 10
    compare(fn)
    Image.register_open("DOT", Dot, lambda head: head == b"DOT")
    compare(fn)
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    compare(fn)

    def deep(depth):
        return depth and deep(depth - 1) + 1
    def quiet(row):
        warnings.warn("passed over")
        return {"y": [deep(2000), len(str(10**5000))]}
    path = pool.map(fn, {"x": [1]}).path
    sys.setrecursionlimit(5000)
    sys.set_int_max_str_digits(0)
    warnings.filterwarnings("ignore", "passed")
    compare(quiet)
    assert pool.map(fn, {"x": [1]}).path == path
    """
    assert compared(scripts, source) == [[0, 4], [1, 4], [1, 0], [2000, 5001]]


class Tally:
    def __init__(self):
        self.counts, self.total, self.constant = {"rows": 0}, 0, [1]

    def __call__(self, row):
        self.counts["rows"] += 1
        self.total += self.constant[0]


def test_a_function_that_changes_what_it_captured_is_warned_once_for_each(pool):
    seen, lookup, groups, tally = set(), {1: [2]}, {"all": []}, Tally()
    ids = itertools.count() if sys.version_info < (3, 14) else None  # From then on it cannot be pickled.

    def fn(row, notes, default=[]):  # noqa: B006
        for change in (seen.add, notes.append, default.append, groups["all"].append):
            change(row["x"] % 100)
        tally(row)
        return {"id": (next(ids) if ids else 0) + lookup[1][0]}

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        pool.map(fn, numbers(1000), fn_kwargs={"notes": []})
    assert all("Workers do not share it" in str(one.message) and one.filename == __file__ for one in heard)
    names = sorted(str(one.message).partition("changes ")[2].partition(",")[0].strip("'\"") for one in heard)
    assert names == [
        "counts",
        "default",
        "fn_kwargs['notes']",
        "groups",
        *["ids"] * bool(ids),
        "seen",
        "total",
    ]
