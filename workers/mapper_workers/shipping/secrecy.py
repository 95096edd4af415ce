"""Tell credentials by their names. A new key changes no result."""

import functools
import re
from collections.abc import Mapping

_SECRET_WORD = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_PLAINLY_SECRET = re.compile(
    r"(API_?KEY|ACCESS_KEY|(?<!EOS_)(?<!BOS_)(?<!PAD_)(?<!SEP_)TOKEN|SECRET|SECRET_KEY|PASSWORD)$",
    re.IGNORECASE,
)
MIN_EMBEDDED_CHARS = 8


def may_be_secret(name: str) -> bool:
    return bool(_SECRET_WORD.search(name))


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Leaves out `MAX_TOKENS` and `SORT_KEY`."""
    return bool(_PLAINLY_SECRET.search(name))


class Redactor:
    """Puts the name of a secret variable in place of its value, which a script may have copied."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        names = sorted(filter(is_secret, environment), reverse=True)
        self._names = {value: f"${name}" for name in names if (value := environment.get(name))}
        self._encoded = [value.encode(errors="surrogatepass") for value in self._names]

    def may_apply_to(self, data: bytes) -> bool:
        return any(secret in data for secret in self._encoded)

    def __call__(self, text: str) -> str:
        for value, name in self._names.items():
            if text == value or len(value) >= MIN_EMBEDDED_CHARS:
                text = text.replace(value, name)
        return text
