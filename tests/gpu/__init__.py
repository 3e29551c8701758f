"""What needs a GPU, and the tests of `scripts/gpu_check.py`, whose modules they import as it does."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
