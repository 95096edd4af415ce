"""The `__main__` of a process that the user's function starts with `spawn` or `forkserver`.

`multiprocessing` runs its parent's main module again, to find the functions that it is sent by name. A worker's
came in the payload, so this loads that.
"""

import ast
import os
import sys

from .shipping.unpack import PAYLOAD_VARIABLE, unpack

if __name__ == "__mp_main__":
    _path, _module_roots = ast.literal_eval(os.environ[PAYLOAD_VARIABLE])
    unpack(_path, _module_roots)
    globals().update(
        {name: value for name, value in vars(sys.modules["__main__"]).items() if name[:2] != "__"}
    )
