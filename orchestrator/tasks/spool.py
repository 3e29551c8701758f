"""A nameless temporary file for what is too large to keep in memory."""

import errno
import os
import shutil
import tempfile
import weakref
from functools import cached_property
from typing import IO

from sandloop.actors.errors import BadInputError


class Spool:
    """Holds pieces one after another. It lives as long as the tasks that refer to it, and leaves nothing behind."""

    def __init__(self) -> None:
        self.size = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # Not `file.close`, which would try again to write to a full disk.
        return file

    def add(self, content: IO[bytes]) -> int:
        """Returns the offset at which it starts."""
        offset = self.size
        try:
            shutil.copyfileobj(content, self._file)
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise BadInputError(
                f"{tempfile.gettempdir()} has no room for the tasks. Set TMPDIR to a larger disk."
            ) from None
        self.size = self._file.tell()
        return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)
