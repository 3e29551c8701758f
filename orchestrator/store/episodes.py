"""`episodes/`: a Parquet file for each step and each evaluation, and some for the episodes that were not trained."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.store.episode_files import Fate, StoredEpisode, write_episodes
from sandloop.orchestrator.store.writer import Writer

__all__ = ["FILE_STEM", "EpisodeStore", "Fate", "StoredEpisode"]

log = logging.getLogger("sandloop")

FILE_STEM = re.compile(r"(step|eval|untrained|served)-(\d+)(-\d+)?")


def _kind_and_step(name: str) -> tuple[str, int]:
    kind, step, *_ = name.removesuffix(".parquet").split("-")
    return kind, int(step)


class EpisodeStore:
    """Writes a run's episodes, a whole file at a time, and cuts them back to a checkpoint on a resume.

    It lists its folder once, so asking what it holds needs no disk, and includes files that are still to be written.
    """

    def __init__(self, folder: Path, writer: Writer | None = None, max_size: int | None = None) -> None:
        """With `max_size`, the oldest files are removed to keep the folder within that many bytes."""
        self._folder = folder
        self._writer = writer or Writer()
        self._max_size = max_size
        paths = [path for path in folder.glob("*.parquet") if FILE_STEM.fullmatch(path.stem)]
        self._names = {path.name for path in paths}
        files = map(_kind_and_step, self._names)
        self.last_served = max((number for kind, number in files if kind == "served"), default=0)
        # Only the writer's thread uses these two.
        self._sizes = {path.name: path.stat().st_size for path in paths} if max_size else {}
        self._has_removed = False

    def write_trained(self, step: int, episodes: Sequence[StoredEpisode]) -> None:
        self._write(f"step-{step:06}.parquet", episodes)

    def write_evaluated(self, step: int, episodes: Sequence[StoredEpisode]) -> None:
        self._write(f"eval-{step:06}.parquet", episodes)

    def write_served(self, episodes: Sequence[StoredEpisode]) -> None:
        """Its files are numbered as they come, across a service's attempts."""
        self.last_served += 1
        self._write(f"served-{self.last_served:06}.parquet", episodes)

    def write_untrained(self, step: int, episodes: Sequence[StoredEpisode]) -> None:
        """`step` is the one that was being gathered, which may have several such files."""
        if not episodes:
            return
        number = 0
        while f"untrained-{step:06}-{number}.parquet" in self._names:
            number += 1
        self._write(f"untrained-{step:06}-{number}.parquet", episodes)

    def untrained_files(self) -> list[str]:
        return sorted(name for name in self._names if name.startswith("untrained-"))

    def was_evaluated(self, step: int) -> bool:
        return f"eval-{step:06}.parquet" in self._names

    def cut_back(self, step: int, untrained_files: Sequence[str]) -> None:
        """Remove what came after a checkpoint. Step 0 is the start, before the first evaluation."""
        kept = set(untrained_files)
        for name in list(self._names):
            kind, of_step = _kind_and_step(name)
            stays = name in kept if kind == "untrained" else step > 0 and of_step <= step
            if not stays:
                (self._folder / name).unlink()
                self._names.remove(name)
                self._sizes.pop(name, None)
        for path in self._folder.glob(".*.partial"):
            path.unlink()

    def _write(self, name: str, episodes: Sequence[StoredEpisode]) -> None:
        self._names.add(name)
        self._writer.write(self._folder / name, partial(self._write_now, name, tuple(episodes)))

    def _write_now(self, name: str, episodes: Sequence[StoredEpisode]) -> None:
        self._folder.mkdir(exist_ok=True)
        write_episodes(self._folder / name, episodes)
        if self._max_size:
            self._sizes[name] = (self._folder / name).stat().st_size
            self._shrink_to(self._max_size)

    def _shrink_to(self, max_size: int) -> None:
        """The files of the last trained step stay, since they tell whether the run is finished."""
        excess = sum(self._sizes.values()) - max_size
        if excess <= 0:
            return
        files = {name: _kind_and_step(name) for name in self._sizes}
        last_step = max((step for kind, step in files.values() if kind in ("step", "served")), default=0)
        for name in sorted(files, key=lambda name: files[name][1]):
            if excess <= 0 or files[name][1] >= last_step:
                return
            if not self._has_removed:
                self._has_removed = True
                log.info("%s has reached run.max_episodes_size, so its oldest files are being removed.", self._folder)
            (self._folder / name).unlink(missing_ok=True)
            excess -= self._sizes.pop(name)

    def find(self, episode_id: str) -> dict[str, Any]:
        """The episode's task, reward and turns."""
        import pyarrow.parquet

        for path in sorted(self._folder.glob("*.parquet")):
            columns = ["task_id", "reward", "turns"]
            wanted = [("episode_id", "=", episode_id)]
            try:
                rows = pyarrow.parquet.read_table(path, columns=columns, filters=wanted).to_pylist()
            except FileNotFoundError:  # A live run has removed it.
                continue
            if rows:
                return dict(rows[0])
        raise BadInputError(f"--episode: {self._folder} has no episode {episode_id}. Name its run with --run.dir.")
