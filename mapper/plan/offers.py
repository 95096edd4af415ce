"""What the books of a job's kin have to offer, found without reading the job's input."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable

from ..results.answers import Book, Scope

MAX_READ_SETS = 8
"""Each costs a pass over the input."""
LOOKUP_SECONDS = 1e-6
CHEAP_SECONDS = 20e-6
"""Both a row."""

Read = tuple[str, ...]


@dataclasses.dataclass
class Offers:
    is_by_batch: bool
    tokens: dict[Read, dict[Book, list[str]]] = dataclasses.field(default_factory=dict)
    """Of the pages, by the columns that their calls read. Newest first."""
    oldest_ns: int = 0
    """No answer from before this holds: a `cache=False` may have replaced it, and left no key to tell."""
    seconds: float = 0.0
    calls: int = 0
    is_uneven: bool = False
    """Whether a batch of the function gave another number of rows. Any that did not may have done so by chance."""

    def is_worth_a_look(self, rows: int) -> bool:
        is_dear = self.seconds >= min(rows * LOOKUP_SECONDS, self.calls * CHEAP_SECONDS)
        return bool(self.tokens) and is_dear and not self.is_uneven

    def _add(self, book: Book, holds: Callable[[Scope], bool]) -> bool:
        """Returns whether every call of its job is now on offer, or is of no concern to this input."""
        tokens: dict[Read, list[str]] = defaultdict(list)
        reached, seconds, calls = 0, 0.0, 0
        for token, page in book.pages():
            if page.is_uneven and not self.is_by_batch:
                self.is_uneven = True
                return False
            if section := page.section(self.is_by_batch):
                for read in {one.scope.read for one in section.patterns if holds(one.scope)}:
                    tokens[read].append(token)
                seconds, calls = seconds + section.seconds, calls + len(section.answers)
                reached = (
                    max(reached, page.stop) if section.is_complete and page.start <= reached else reached
                )
        for read, own in tokens.items():
            if read in self.tokens or len(self.tokens) < MAX_READ_SETS:
                self.tokens.setdefault(read, {})[book] = own
        self.seconds, self.calls = self.seconds + seconds, self.calls + calls
        cover = book.cover() if book.is_afresh else None
        return cover is not None and reached == cover[1] and tokens.keys() <= self.tokens.keys()


def offers_in(books: Iterable[Book], is_by_batch: bool, holds: Callable[[Scope], bool]) -> Offers:
    offers = Offers(is_by_batch)
    for book in books:
        if not offers._add(book, holds) and book.is_afresh:
            offers.oldest_ns = book.started_ns
            break
    return offers
