"""Who may use the service. Each key is an *owner*, which sees only its own clients and rollouts."""

import hashlib
import hmac
import ipaddress
import os
import re

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.wire import KEY_VARIABLE

NO_KEY = ""
"""The owner of everything in a service that has no key."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _fingerprint(key: str) -> str:
    """It is stored in the run folder, so it is slow to guess a weak key from."""
    return hashlib.scrypt(key.encode(), salt=b"sandloop", n=1 << 14, r=8, p=1, dklen=16).hex()


class Keys:
    """The keys in `SANDLOOP_API_KEY`, which commas or white space separate."""

    def __init__(self, host: str) -> None:
        """Refuses to listen on `host` without a key, unless that is loopback."""
        keys = os.environ.get(KEY_VARIABLE, "").replace(",", " ").split()
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise BadInputError(f"{KEY_VARIABLE}: a key may have only ASCII letters, digits and punctuation.")
        if not keys and not is_loopback(host):
            raise BadInputError(
                f"serve.host: other machines can reach {host}, so it needs a key. Set {KEY_VARIABLE} to a long random "
                "text, such as the output of `openssl rand -hex 24`."
            )
        self._owners = {key.encode(): _fingerprint(key) for key in keys}

    def __len__(self) -> int:
        return len(self._owners)

    def owner_of(self, token: str) -> str | None:
        if not self._owners:
            return NO_KEY
        given = token.encode()
        return next((owner for key, owner in self._owners.items() if hmac.compare_digest(key, given)), None)

    def label(self, owner: str, name: str) -> str:
        """What the journal and the pool call a client. Two keys may each have one of the same name."""
        return f"{name}@{owner[:8]}" if len(self._owners) > 1 else name
