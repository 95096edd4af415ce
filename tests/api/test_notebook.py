"""In a real Jupyter kernel."""

import os
import textwrap

import pytest
from helpers import wait_until
from jupyter_client import KernelManager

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
