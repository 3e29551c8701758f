"""Puts each served episode in `episodes/`, once, for the tools that read a run folder."""

import asyncio
import logging
from collections.abc import Sequence

from sandloop.orchestrator.serve.database import Database
from sandloop.orchestrator.store.episode_files import Fate, StoredEpisode
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.wire import Rollout

log = logging.getLogger("sandloop")

_EPISODES_A_FILE = 1024


class Archive:
    """Gathers ended rollouts into files.

    The database notes each rollout's file before that is written. So the next start knows which ones a crash left out.
    """

    def __init__(self, database: Database, folder: RunFolder) -> None:
        self._database = database
        self._folder = folder
        self._gathered: dict[int, Sequence[StoredEpisode]] = {}

    def add(self, number: int, episodes: Sequence[StoredEpisode]) -> None:
        self._gathered[number] = episodes

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._gathered.values())) >= _EPISODES_A_FILE

    async def write(self) -> None:
        """One call at a time. If it raises `DiskError`, the next call has the same episodes."""
        numbers = list(self._gathered)
        if numbers:
            await self._database.note_file(numbers, self._folder.episodes.last_served + 1)
            self._folder.episodes.write_served([one for number in numbers for one in self._gathered.pop(number)])

    async def catch_up(self) -> None:
        for number in await self._database.without_a_file(self._folder.episodes.last_served):
            self.add(number, await asyncio.to_thread(_episodes_of, await self._database.result(number)))
            if self.is_full:
                await self.write()
                await self._folder.disk.wait_for_room()
        await self.write()


def _episodes_of(result: bytes) -> list[StoredEpisode]:
    try:
        rollout = Rollout.model_validate_json(result)
    except ValueError as error:  # The other results must still be served.
        log.warning("A stored result cannot be read, and is left out of episodes/: %s", error)
        return []
    return [
        StoredEpisode(one.as_episode(rollout.task_id), Fate.SERVED, one.advantage, tuple(one.turn_advantages))
        for one in rollout.episodes
    ]
