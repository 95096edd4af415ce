"""In a real Jupyter kernel."""

import base64
import io
import os
import pickle
import textwrap
from html.parser import HTMLParser

import pytest
import soundfile
from helpers import wait_until
from jupyter_client import KernelManager
from media import clip, heard, picture, pictures, tone
from PIL import Image

import mapper

DEFINE = """
    import mapper, time
    from dataclasses import dataclass

    @dataclass
    class Scale:
        factor: int = {factor}

    def scale(row):
        print("saw", row["x"])
        time.sleep(0.2)
        return {{"y": row["x"] * Scale().factor}}
"""
MAP = """
    with mapper.Pool(workers=2) as pool:
        result = pool.map(scale, {"x": [1, 2, 3]})
    list(result["y"])
"""


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=folder, env={**os.environ, "MAPPER_CACHE_DIR": str(folder / "cache")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)

    def run(self, cell):
        """The cell's outputs, by kind."""
        outputs = {}

        def collect(message):
            content = message["content"]
            outputs.setdefault(content.get("name", message["msg_type"]), []).append(content)

        reply = self.client.execute_interactive(textwrap.dedent(cell), output_hook=collect, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return outputs


def printed(outputs, stream="stdout"):
    return sorted("".join(one["text"] for one in outputs.get(stream, ())).splitlines())


def value(outputs, kind="text/plain"):
    return outputs["execute_result"][0]["data"][kind]


@pytest.fixture
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("nb"))
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


def test_one_bar_the_workers_prints_and_a_cache_that_survives_rerun_cells(notebook):
    notebook.run(DEFINE.format(factor=2))
    first = notebook.run(MAP)
    assert (value(first), printed(first), printed(first, "stderr")) == (
        "[2, 4, 6]",
        ["saw 1", "saw 2", "saw 3"],
        [],
    )
    assert len(first["display_data"]) == 1
    assert 'value="100"' in first["update_display_data"][-1]["data"]["text/html"]
    assert "<table>" in value(notebook.run("result"), "text/html")

    notebook.run("\n    # A comment moves every line.\n" + DEFINE.format(factor=2))
    again = notebook.run(MAP)
    assert (value(again), printed(again)) == ("[2, 4, 6]", [])

    notebook.run(DEFINE.format(factor=10))
    assert value(notebook.run(MAP)) == "[10, 20, 30]"


@pytest.mark.slow
def test_a_traceback_shows_the_cells_line_and_an_interrupt_leaves_the_kernel_usable(notebook, calls):
    notebook.run(
        "import mapper, time\npool = mapper.Pool(workers=1)\ndef bad(row):\n    return 1 // row['x']"
    )
    failed = notebook.run(
        "try:\n    pool.map(bad, {'x': [0]})\nexcept mapper.MapError as e:\n    print(e.failures[0].traceback)"
    )
    assert "    return 1 // row['x']" in printed(failed)

    signal = f"print(1, file=open({calls.path!r}, 'w'), flush=True)"
    hang = f"pool.map(lambda row: ({signal}, time.sleep(600)), {{'x': [0]}})"
    # By default a kernel drops the cells that reach it just after an error.
    request = notebook.client.execute(hang, stop_on_error=False)
    wait_until(calls.seen)
    notebook.manager.interrupt_kernel()
    while (reply := notebook.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != request:
        pass
    assert reply["content"]["ename"] == "KeyboardInterrupt"
    assert value(notebook.run("pool.map(lambda row: {'y': 1}, {'x': [0]})[0]")) == "{'x': 0, 'y': 1}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f"{data}|"

    def media(self, tag):
        sources = (one["src"] for name, one in self.tags if name == tag)
        return [io.BytesIO(base64.b64decode(source.partition(";base64,")[2])) for source in sources]


HOSTILE = '"><img src=x onerror=alert(1)>'


def test_show_and_failures_draw_media_and_keep_users_text_as_text(notebook, tmp_path):
    picture(tmp_path / f"pets/{HOSTILE}/{HOSTILE}.png", 640)
    (picture(tmp_path / f"pets/dog/<script>{HOSTILE}.png")).write_bytes(b"<svg onload=alert(1)>")
    clip(tmp_path / f"clips/{HOSTILE}.flac", tone(8000 * 40), format="FLAC")
    notebook.run(
        f"import mapper; pets, clips = (mapper.load({str(tmp_path)!r} + one) for one in ('/pets', '/clips'))"
    )
    shown = [notebook.run(f"{name}.show()")["display_data"][0]["data"] for name in ("pets", "clips")]
    failing = "pets.map(lambda row: {'y': row['image'].width / 0}, num_proc=0, on_error='skip').failures"
    pages = [Page(one["text/html"]) for one in shown]
    pages += [Page(value(notebook.run(cell), "text/html")) for cell in ("pets", failing)]
    allowed = {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "br", "small", "img", "audio"}
    for page in pages:
        assert {tag for tag, _ in page.tags} <= allowed
        assert {name for _, one in page.tags for name in one} <= {"class", "src", "title", "controls"}
    for page in (pages[0], *pages[2:]):
        assert [Image.open(one).width for one in page.media("img")] == [128]
        assert (f"|{HOSTILE}|" in page.text, "|dog|" in page.text, "cannot decode" in page.text) == (
            True,
        ) * 3
    assert [round(soundfile.info(one).duration) for one in pages[1].media("audio")] == [30]
    assert ("ZeroDivisionError" in pages[3].text, "dog" in shown[0]["text/plain"]) == (True, True)


def test_in_a_terminal_they_are_tables(make_pool, tmp_path, capsys):
    pictures(tmp_path / "pets", "cat/a\x1b[2J.png", "dog/b.png", "dog/c.png")
    (data := mapper.load(tmp_path / "pets")).show(2)
    assert capsys.readouterr().out.splitlines() == [
        "Dataset: 3 rows, 2 columns",
        "  image                 label",
        "  image 'a\\x1b[2J.png'  cat",
        "  image 'b.png'         dog",
    ]
    (tmp_path / "t.csv").write_text("x\n1\n0\n")
    for source, last in ((data, "image 'b.png'  dog"), (tmp_path / "t.csv", "zero  0")):
        result, _ = heard(
            make_pool(workers=0).filter,
            lambda row: 1 / (row["x"] if "x" in row else row["image"].width - 2),
            source,
            on_error="skip",
        )
        assert repr(result.failures).splitlines()[2].endswith(last)
        assert pickle.loads(pickle.dumps(result.failures)) == [result.failures[0]]
    assert repr(mapper.load(result.path).failures) == repr(result.failures)
