"""Which client of `sandloop serve` each group was for, as the service's journal tells it."""

from typing import NamedTuple

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Event
from sandloop.orchestrator.store.saved_run import Handlers, SavedRun

NO_CLIENT = "(none)"
"""Stands for a sandbox or an episode that the journal ties to no rollout."""


class Owner(NamedTuple):
    """A client, with the model that it had when it asked for a group."""

    client: str
    model: str


class Owners:
    """Learns each group's `Owner` in one scan of the journal. A rollout is accepted before its other events."""

    def __init__(self, run: SavedRun) -> None:
        self.is_service = False
        self.latest: dict[str, Owner] = {}
        """By client, in the order in which they came."""
        self._nobody = Owner(NO_CLIENT, run.setting("model.name"))
        self._of_group: dict[str, Owner] = {}

    @classmethod
    def of(cls, run: SavedRun) -> "Owners":
        """For a reader that makes no scan of its own. Only a folder with served episodes is worth one."""
        owners = cls(run)
        if any(run.path.glob("episodes/served-*.parquet")):
            run.scan(owners.handlers)
        return owners

    @property
    def handlers(self) -> Handlers:
        return {
            "service_listening": self._listening,
            "client_registered": self._registered,
            "rollout_accepted": self._accepted,
        }

    def of_group(self, group_id: str) -> Owner:
        return self._of_group.get(group_id, self._nobody)

    def of_episode(self, episode_id: object) -> Owner:
        return self.of_group(str(episode_id).rpartition("-")[0])

    def refuse_unknown(self, client: str, run: SavedRun) -> None:
        if client not in self.latest:
            known = f"Its clients: {', '.join(self.latest)}." if self.latest else "Only a service's folder has any."
            raise BadInputError(f"--client: {run.path} has no client {client}. {known}")

    def _listening(self, _: Event) -> None:
        self.is_service = True

    def _registered(self, event: Event) -> None:
        client = str(event["client"])
        self.latest[client] = Owner(client, str(event.get("model") or self._nobody.model))

    def _accepted(self, event: Event) -> None:
        self.is_service = True
        client = str(event["client"])
        self._of_group[event["group_id"]] = self.latest.setdefault(client, Owner(client, self._nobody.model))
