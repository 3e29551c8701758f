"""The parts of `vs_trl.py`."""
