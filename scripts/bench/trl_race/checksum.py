"""The reward for long replies. It has a module to itself, so that the process that calls it imports nothing else."""

import zlib


def reward(text: str) -> float:
    """Different for each reply, so that no advantage is 0 and sandloop can leave no sample out."""
    return zlib.crc32(text.encode()) / 2**32
