"""A row that may reach compiled code is filled, and then counts whole. One that is only subscripted must not be."""

import json

import pytest

from mapper_workers.shipping.flows import uses_of_argument


def reads(row, *_, **__):
    return row["a"]


def dumps(row, *_, **__):
    return json.JSONEncoder().encode([row])


def wrappers(inner):
    def forwards(*arguments, **options):
        return inner(*arguments, **options)

    def forwards_the_rest(row, *rest):
        return inner(row, 1, *rest)

    def forwards_keywords(row, **options):
        return inner(row, x=1, **options)

    async def awaits(*arguments):
        return inner(*arguments)

    return [forwards, forwards_the_rest, forwards_keywords, awaits]


def adds_in_place(row):
    row["a"] += 1


def chooses(row):
    return row["a" if row["b"] > 1 else "c"], row[row["d"] or "e"], next(iter(row))


def chooses_what_to_hand_on(row):
    return dumps(row if row["a"] else None)


def hands_on_beside_a_choice(row):
    return dumps(row, 1 if row["a"] else 2)


def hands_on_beside_a_default(row):
    return dumps(row, row["a"] or 2)


def shifts(*arguments):
    return dumps(1, *arguments)


def unpacks(*arguments):
    return dumps(arguments[0])


def hands_on_or_else(row):
    return dumps(row or {})


@pytest.mark.parametrize("fn", [*wrappers(reads), adds_in_place, chooses])
def test_a_row_that_is_only_read_is_followed(fn):
    assert () not in uses_of_argument(fn, 0)


@pytest.mark.parametrize(
    "fn",
    [
        *wrappers(dumps),
        chooses_what_to_hand_on,
        hands_on_beside_a_choice,
        hands_on_beside_a_default,
        shifts,
        unpacks,
        hands_on_or_else,
    ],
)
def test_a_row_that_leaves_is_seen_to(fn):
    assert () in uses_of_argument(fn, 0)
