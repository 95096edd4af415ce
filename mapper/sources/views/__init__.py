"""Sources that show other sources' rows differently, and copy none of them."""

from ...stored import __getattr__  # noqa: F401  (older pickles look for views here)
