"""Python runs this as it starts, under `make test`.

Importing PyTorch and verl spends a quarter of its time looking for garbage, and the tests do that in hundreds of
processes.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # or the interpreter looks once more as it ends
