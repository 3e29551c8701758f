"""The `gateway` section."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from sandloop.actors.settings import Settings, Size

_BEHIND_A_PROXY = 8642


class GatewaySettings(Settings):
    """Where the router listens for agents, and how their sandboxes reach it."""

    host: str = Field(
        "127.0.0.1",
        description="The address on which the run listens for the model requests of agents in remote sandboxes.",
    )
    port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="The port for those requests. Unset: the one in `public_url`, or else 8642. Without `public_url`, "
        "any free port.",
    )
    public_url: str | None = Field(
        None,
        pattern="^https?://[^/]",
        description="The URL at which remote sandboxes reach that host and port, without `/v1`.",
    )
    max_body: Size = Field(8 << 20, description="An agent's request that is larger than this is refused.")

    @field_validator("public_url")
    @classmethod
    def _without_version(cls, url: str | None) -> str | None:
        if url is None:
            return None
        try:
            port = urlsplit(url).port
        except ValueError:
            raise ValueError("should be a URL with a host, and any port from 1 to 65535") from None
        return None if port == 0 else url.rstrip("/").removesuffix("/v1")

    @property
    def listening_port(self) -> int:
        """0 is any free one."""
        if self.port:
            return self.port
        if self.public_url:
            return urlsplit(self.public_url).port or _BEHIND_A_PROXY
        return 0
