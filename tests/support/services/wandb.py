"""Stands in for the part of wandb's GraphQL service that keeps saved views."""

import base64

from aiohttp import web

from tests.support.services.background import serve

KEY = "k" * 40


class Wandb:
    def __init__(self, projects):
        self._projects, self.views = projects, {}
        port, self.close = serve(self._answer)
        self.url = f"http://127.0.0.1:{port}"

    def variables(self, folder):
        """With these the SDK knows no other server, and no login of the user's."""
        names = ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        own = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "WANDB_MODE": "online", "NETRC": str(folder / "netrc")}
        return dict.fromkeys(names, str(folder)) | own | {"WANDB_ERROR_REPORTING": "false"}

    async def _answer(self, request):
        if request.headers.get("Authorization") != f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}":
            return web.json_response({"errors": [{"message": "user is not logged in"}]}, status=401)
        if not request.path.endswith("/graphql"):
            return web.Response(status=404)
        body = await request.json()
        query, given = body["query"], body.get("variables") or {}
        if "upsertView" in query:
            if (given["entityName"], given["projectName"]) not in self._projects:
                return web.json_response({"errors": [{"message": "project not found"}], "data": None}, status=404)
            view = given | {"id": given.get("id") or f"view{len(self.views)}", "updatedAt": "2026-01-01T00:00:00"}
            self.views[view["id"]] = view
            return web.json_response({"data": {"upsertView": {"view": view, "inserted": "id" not in given}}})
        if "allViews" in query:
            edges = [{"node": view} for view in self.views.values() if view["name"] == given["viewName"]]
            return web.json_response({"data": {"project": {"allViews": {"edges": edges}}}})
        return web.json_response({"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}}})
