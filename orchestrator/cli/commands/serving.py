"""The `serve` command."""

from argparse import Namespace

from sandloop.actors.plugins import require_extra
from sandloop.orchestrator.api import prepare_for_ray
from sandloop.orchestrator.cli.commands import Overrides, Result
from sandloop.orchestrator.cli.commands.training import settings_of
from sandloop.orchestrator.cluster.signals import run_until_signalled
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import plan_serving
from sandloop.orchestrator.serve.keys import Keys
from sandloop.orchestrator.store.identity import refuse_unusable_folder


def serve(arguments: Namespace, overrides: Overrides) -> Result:
    config = load_config(arguments.config, overrides)
    keys = Keys(config.serve.host)
    plan = plan_serving(config, download=not arguments.dry_run)
    if arguments.dry_run:
        return settings_of(plan, others="to serve")
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        require_extra("sandloop serve", "serve", module)
    from sandloop.orchestrator.serve.listening import bound_socket

    refuse_unusable_folder(config.run.folder, serves=True)
    with bound_socket(config.serve) as bound:
        prepare_for_ray(plan)
        from sandloop.orchestrator.serve.running import run_service

        run_until_signalled(run_service(plan, keys, bound))
    return Result({"run_dir": str(config.run.folder)}, f"Stopped. The service's folder is {config.run.folder}.")
