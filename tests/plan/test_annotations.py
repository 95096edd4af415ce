"""Annotated code is found again and runs. From Python 3.14, annotations are code that runs on demand."""

import sys

import pytest
from helpers import slow

SCRIPT = """
    import dataclasses, enum, functools, typing
    import pydantic, mapper
    if typing.TYPE_CHECKING:
        from nowhere import Row

    class Plain:
        step: int = 1

    @dataclasses.dataclass
    class Settings:
        step: int = 1
        last: list[ROW] | None = None

    class Model(pydantic.BaseModel):
        step: int = 1

        @pydantic.field_validator("step")
        @classmethod
        def checked(cls, step: int) -> int:
            return step

    class Pair(typing.NamedTuple):
        step: int = 1

    class Keys(typing.TypedDict):
        step: int

    class Mode(enum.Enum):
        step: int = 1

    @functools.cache
    def cached(row: ROW) -> int:
        return 1

    def defining_a_class():
        class Local:
            step: int = 1
        return Local.step

    def fn(row: ROW) -> dict[str, int]:
        print("called")
        steps = [Plain.step, Settings().step, Model(step="1").step, Pair().step, Mode.step.value]
        hints = [typing.get_type_hints(one)["step"].__name__ for one in (Plain, Model, Pair, Keys)]
        return {"y": sum(steps) + cached(0) + defining_a_class(), "hints": " ".join(hints)}

    with mapper.Pool(workers=1, progress=False) as pool:
        first, again = (pool.map(fn, {"x": [0]}) for _ in range(2))
    assert first.path == again.path
    print(first[0]["y"], first[0]["hints"])
"""
LAZY = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy only from Python 3.14")


@pytest.mark.parametrize("row_type", [slow("dict"), pytest.param("Row", marks=LAZY)])
def test_annotated_code_runs_and_is_the_same_job_wherever_its_lines_are(scripts, row_type):
    source = SCRIPT.replace("ROW", row_type)
    assert scripts.run(source).stdout == "called\n7 int int int int\n"
    for lines in (1, 300):  # A line number past 255 is compiled differently.
        assert scripts.run("\n    # A comment." * lines + source).stdout == "7 int int int int\n"
    changed = source.replace("class Plain:\n        step: int", "class Plain:\n        step: float")
    assert scripts.run(changed).stdout == "called\n7 float int int int\n"
    changed = source.replace(
        "class Local:\n            step: int = 1", "class Local:\n            step: int = 2"
    )
    assert scripts.run(changed).stdout == "called\n8 int int int int\n"
