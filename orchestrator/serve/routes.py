"""The service's routes. `/openapi.json` is made from them, and from the models in `wire.py`."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from sandloop.actors.errors import DiskError
from sandloop.orchestrator import wire
from sandloop.orchestrator.serve.guard import Guard, answer_to
from sandloop.orchestrator.serve.keys import Keys
from sandloop.orchestrator.serve.metrics import ServiceMetrics
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.service import Service
from sandloop.orchestrator.wire import Code

_RETRY_AFTER_A_DISK_ERROR = 10
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}}


def _refusals(*codes: Code) -> dict[int | str, dict[str, Any]]:
    """For the spec."""
    described: dict[int | str, dict[str, Any]] = {}
    for status in sorted({code.status for code in codes}):
        names = " or ".join(f"`{code}`" for code in codes if code.status == status)
        described[status] = {"model": wire.Refusal, "description": f"Refused as {names}."}
        if status in (Code.FULL.status, Code.UNAVAILABLE.status):
            described[status]["headers"] = _RETRY_AFTER
    return described


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _owner(request: Request) -> str:
    return str(request.state.owner)


TheService = Annotated[Service, Depends(_service)]
Owner = Annotated[str, Depends(_owner)]
_OF_A_NAME = (Code.NOT_FOUND, Code.INVALID, Code.UNAVAILABLE)
_OF_A_BODY = (Code.MALFORMED, Code.INVALID, Code.UNAVAILABLE)

_open = APIRouter()
_guarded = APIRouter(responses=_refusals(Code.UNAUTHORISED, Code.TOO_LARGE))


def _json(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json")


@_open.get("/health", responses=_refusals(Code.UNAVAILABLE))
async def health(service: TheService) -> wire.Health:
    """Whether the service takes requests. It needs no key."""
    service.rollouts.refuse_if_draining()
    return wire.Health()


@_guarded.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: TheService, owner: Owner) -> Response:
    """The pools, and this key's clients, in Prometheus's format. A client's counts end with its lease."""
    return Response(generate_latest(ServiceMetrics(service, owner)), media_type=CONTENT_TYPE_LATEST)


@_guarded.get("/v1/tasks")
async def list_tasks(service: TheService) -> wire.Tasks:
    """The tasks that a request can name."""
    return service.tasks.listing()


@_guarded.post(
    "/v1/rollouts",
    status_code=202,
    response_model=wire.Rollout,
    responses={200: {"model": wire.Rollout, "description": "The same request has come before."}}
    | _refusals(*_OF_A_BODY, Code.NOT_FOUND, Code.ID_TAKEN, Code.NOT_REGISTERED, Code.FULL),
)
async def submit_rollout(body: wire.RolloutRequest, service: TheService, owner: Owner) -> Response:
    """Starts a rollout, and answers at once. From then on it survives a restart of the service.

    A freed slot goes to the waiting client that holds the fewest, and no episode is stopped to make room. All clients
    share the service's environments, rewards, limits and instance of `grpo.algorithm`. A client is refused as `full`
    past `serve.queue_size` or `serve.max_brought_size`.
    """
    rollout, is_new = await service.submit(owner, body)
    return _json(rollout, 202 if is_new else 200)


@_guarded.get("/v1/rollouts/{id}", response_model=wire.Rollout, responses=_refusals(*_OF_A_NAME))
async def get_rollout(
    id: wire.RolloutId,
    service: TheService,
    owner: Owner,
    wait: Annotated[float, Query(ge=0, le=wire.MAX_WAIT, description="Seconds to wait, up to half the lease.")] = 0,
) -> Response:
    """Its status and, once that is final, its episodes."""
    return _json(await service.get(owner, id, wait))


@_guarded.delete("/v1/rollouts/{id}", response_model=wire.Rollout, responses=_refusals(*_OF_A_NAME))
async def cancel_rollout(id: wire.RolloutId, service: TheService, owner: Owner) -> Response:
    """Cancels it, and frees its slots. One that has ended stays as it is."""
    return _json(await service.cancel(owner, id))


@_guarded.post("/v1/results", response_model=wire.Results, responses=_refusals(*_OF_A_BODY))
async def wait_for_results(body: wire.ResultsRequest, service: TheService, owner: Owner) -> Response:
    """Those of several rollouts that have ended."""
    return _json(await service.results(owner, body.ids, body.wait))


@_guarded.put(
    "/v1/clients/{name}",
    responses=_refusals(*_OF_A_BODY, Code.NOT_FOUND, Code.OLDER_VERSION, Code.SERVER_UNREACHABLE, Code.FULL),
)
async def register_client(
    name: wire.ClientName, body: wire.Registration, service: TheService, owner: Owner
) -> wire.ClientState:
    """Registers a client, renews its lease, or tells of its new weights. Another server cancels its rollouts."""
    return await service.registry.register(owner, name, body)


@_guarded.delete("/v1/clients/{name}", status_code=204, responses=_refusals(Code.NOT_FOUND, Code.INVALID))
async def unregister_client(name: wire.ClientName, service: TheService, owner: Owner) -> None:
    """Cancels its unfinished rollouts, and forgets it. Its results stay."""
    await service.registry.unregister(owner, name)


async def _refuse(_request: Request, error: Exception) -> Response:
    answer = answer_to(_as_refusal(error))
    if isinstance(error, HTTPException):
        answer.headers.update(error.headers or {})
    return answer


def _as_refusal(error: Exception) -> RefusedError:
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        code = next(code for code in Code if code.status == error.status_code)
        is_of_routing = code in (Code.NOT_FOUND, Code.WRONG_METHOD)
        return RefusedError(code, f"{error.detail}. /openapi.json lists the routes." if is_of_routing else error.detail)
    if isinstance(error, RefusedError):
        return error
    return RefusedError(Code.UNAVAILABLE, str(error), _RETRY_AFTER_A_DISK_ERROR)


def _invalid(error: RequestValidationError) -> RefusedError:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return RefusedError(Code.MALFORMED, f"The body is not JSON: {first['ctx']['error']}.")
    if isinstance(first.get("input"), bytes):
        return RefusedError(Code.MALFORMED, "Send the body with the header Content-Type: application/json.")
    where = ".".join(map(str, first["loc"][1:] or first["loc"]))
    return RefusedError(Code.INVALID, f"{where:.200}: {first['msg'].removeprefix('Value error, ')}.")


def build_app(service: Service, keys: Keys, max_request_size: int) -> FastAPI:
    # The pages of documentation would load scripts from elsewhere.
    app = FastAPI(
        title="sandloop",
        summary="Rollouts in sandboxes, with true rewards and exact tokens.",
        version=version("sandloop"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.include_router(_open)
    # The guard checks the key. This puts it in the spec.
    app.include_router(_guarded, dependencies=[Depends(HTTPBearer(auto_error=False))] if keys else [])
    for kind in (RefusedError, DiskError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, keys=keys, max_size=max_request_size)
    return app
