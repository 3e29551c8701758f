"""`work/`: the finished episodes of unfinished rollouts, and the logs of their running ones."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from sandloop.actors.records import Episode
from sandloop.orchestrator.cluster.episode_logs import FILE_NAME, EpisodeLogs
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.serve.tasks import canonical_json
from sandloop.orchestrator.store.changes import shapes_episodes
from sandloop.orchestrator.store.episode_files import Fate, StoredEpisode, read_episodes, write_episodes
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.store.saved_run import dotted

log = logging.getLogger("sandloop")

_EPISODES = "episodes.parquet"
_OF_TASKS_AND_MODEL = ("tasks.", "model.")


def _settings_digest(config: Config) -> str:
    """Of all that decides how an episode is sampled and graded."""
    shaping = {}
    for name, part in config.parts().items():
        settings = dotted(part.shareable()).items()
        shaping[name] = {
            key: value for key, value in settings if shapes_episodes(key) or key.startswith(_OF_TASKS_AND_MODEL)
        }
    return hashlib.sha256(canonical_json(shaping)).hexdigest()[:16]


class SavedWork:
    """Lets a service's next start go on with its episodes.

    Its folder is named after the settings, so that no group mixes episodes that were graded in two ways.
    Either file is of use without the other, so each is replaced by itself.
    """

    def __init__(self, config: Config, folder: RunFolder, logs: EpisodeLogs) -> None:
        self._path = folder.path / "work" / _settings_digest(config)
        self._disk = folder.disk
        self._logs = logs

    async def save(self, finished: Sequence[Episode], running_ids: Sequence[str]) -> None:
        draft = self._path / "draft"
        await self._logs.save(draft, running_ids)
        await self._disk.call(self._path, self._commit, draft, finished)

    def _commit(self, draft: Path, finished: Sequence[Episode]) -> None:
        (draft / FILE_NAME).replace(self._path / FILE_NAME)
        draft.rmdir()
        write_episodes(self._path / _EPISODES, [StoredEpisode(episode, Fate.UNUSED) for episode in finished])

    async def load(self, wanted_ids: set[str]) -> dict[str, Episode]:
        """Returns the finished ones among these episodes. The others go on from their logs, if they have any."""
        episodes: list[Episode] = await self._disk.call(self._path, self._read, bool(wanted_ids))
        finished = {episode.id: episode for episode in episodes if episode.id in wanted_ids}
        await self._logs.load(self._path)
        self._logs.keep_only(wanted_ids - finished.keys())
        return finished

    def _read(self, is_wanted: bool) -> list[Episode]:
        for folder in self._path.parent.glob("*/"):
            if folder != self._path and is_wanted:
                log.info("The settings have changed, so the unfinished rollouts start again.")
            if folder != self._path or not is_wanted:
                shutil.rmtree(folder)
        try:
            return [stored.episode for stored in read_episodes(self._path / _EPISODES)]
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            log.warning("%s cannot be read, so its episodes run again: %s", self._path / _EPISODES, error)
            return []
