"""Makes the import of torch, transformers and the like a quarter quicker."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Otherwise some extension modules report what they made as leaked.
atexit.register(gc.unfreeze)


@contextmanager
def heavy_imports() -> Iterator[None]:
    """They make millions of objects that never die. The collector looks at those neither now nor later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
