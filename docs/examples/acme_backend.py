"""A backend for a made-up sandbox service. Use `--sandbox.backend acme_backend:Acme`."""

import acme  # the service's own SDK

from sandloop.backends import HostedBackend, Link, ServiceFullError


class AcmeLink(Link):
    def __init__(self, sandbox_id):
        self.id = sandbox_id

    async def execute(self, script):
        return await acme.sandboxes.run(self.id, ["bash"], stdin=script)


class Acme(HostedBackend):
    name = "acme"

    async def start(self, spec):
        request = acme.sandboxes.create(
            image=spec.image or self.settings.image,
            labels=spec.tags,
            idle_timeout=self.settings.lease,
            network=self.is_online(spec),
        )
        return AcmeLink(await self.commit(spec, request))

    async def list_tagged(self, tags):
        return await acme.sandboxes.list(labels=tags)

    async def remove(self, sandbox_id):
        await acme.sandboxes.delete(sandbox_id, missing_ok=True)

    def classify(self, error):
        return ServiceFullError(str(error)) if isinstance(error, acme.QuotaError) else super().classify(error)
