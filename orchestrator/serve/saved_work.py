"""`work/`: the finished episodes of unfinished rollouts, and the logs of their running ones."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandloop.actors.records import Episode
from sandloop.orchestrator.cluster.episode_logs import FILE_NAME, EpisodeLogs
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.serve.rollouts import OpenRollout
from sandloop.orchestrator.store.changes import shapes_episodes
from sandloop.orchestrator.store.digests import digest_of_code
from sandloop.orchestrator.store.episode_files import Fate, StoredEpisode, read_episodes, write_episodes
from sandloop.orchestrator.store.journal import replace_text
from sandloop.orchestrator.store.run_folder import RunFolder
from sandloop.orchestrator.store.saved_run import dotted
from sandloop.orchestrator.wire import canonical_json

log = logging.getLogger("sandloop")

_EPISODES = "episodes.parquet"
_TASKS = "tasks.json"


def _settings_digest(config: Config) -> str:
    """Of all but its task that decides how an episode is sampled and graded."""
    shaping = {}
    for name, part in config.parts().items():
        settings = dotted(part.shareable()).items()
        stated = {key: value for key, value in settings if shapes_episodes(key) or key.startswith("model.")}
        shaping[name] = [stated, digest_of_code(part.env.kind), digest_of_code(part.env.reward)]
    return hashlib.sha256(canonical_json(shaping)).hexdigest()[:16]


class SavedWork:
    """Lets a service's next start go on with its episodes.

    No group may mix episodes that were graded in two ways. So the folder is named after the settings, and has a
    digest of each group's task. That is written last, so a save that is cut short never vouches for older episodes.
    """

    def __init__(self, config: Config, folder: RunFolder, logs: EpisodeLogs) -> None:
        self._path = folder.path / "work" / _settings_digest(config)
        self._disk = folder.disk
        self._logs = logs

    async def save(self, rollouts: Sequence[OpenRollout]) -> None:
        draft = self._path / "draft"
        await self._logs.save(draft, [one for rollout in rollouts for one in rollout.order.episode_ids])
        finished = [episode for rollout in rollouts for episode in rollout.kept.values()]
        digests = {rollout.order.group_id: rollout.requested.digest for rollout in rollouts}
        await self._disk.call(self._path, self._commit, draft, finished, digests)

    def _commit(self, draft: Path, finished: Sequence[Episode], digests: Mapping[str, str | None]) -> None:
        (draft / FILE_NAME).replace(self._path / FILE_NAME)
        draft.rmdir()
        write_episodes(self._path / _EPISODES, [StoredEpisode(episode, Fate.UNUSED) for episode in finished])
        replace_text(self._path / _TASKS, json.dumps(digests))

    async def load(self, rollouts: Sequence[OpenRollout]) -> None:
        """Gives them their finished episodes. Their others will go on from their logs."""
        digests: dict[str, str | None]
        finished: dict[str, Episode]
        digests, finished = await self._disk.call(self._path, self._read, bool(rollouts))
        running = set()
        for rollout in rollouts:
            if rollout.requested.digest and rollout.requested.digest == digests.get(rollout.order.group_id):
                rollout.kept = {one: finished[one] for one in rollout.order.episode_ids if one in finished}
                running |= set(rollout.order.episode_ids) - rollout.kept.keys()
        await self._logs.load(self._path)
        self._logs.keep_only(running)

    def _read(self, is_wanted: bool) -> tuple[dict[str, str | None], dict[str, Episode]]:
        for folder in self._path.parent.glob("*/"):
            if folder != self._path and is_wanted:
                log.info("The settings have changed, so the unfinished rollouts start again.")
            if folder != self._path or not is_wanted:
                shutil.rmtree(folder)
        try:
            digests = dict(json.loads((self._path / _TASKS).read_bytes()))
            return digests, {stored.episode.id: stored.episode for stored in read_episodes(self._path / _EPISODES)}
        except FileNotFoundError:
            return {}, {}
        except (OSError, ValueError, TypeError) as error:
            log.warning("%s cannot be read, so the unfinished rollouts start again: %s", self._path, error)
            return {}, {}
