"""A stand-in for Beaker behind the real beaker-py: gRPC over TLS from its own definitions, and the one REST call."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import trustme
from aiohttp import web
from beaker import beaker_pb2 as pb2
from beaker import beaker_pb2_grpc

from tests.support.services.background import serve

TOKEN = "beaker-token-of-ada"


class Beaker(beaker_pb2_grpc.BeakerServicer):
    """Its user is ada, and its one workspace is team/agents."""

    def __init__(self, folder):
        self.secrets, self.experiments, self.refusal, self.is_down = [], [], None, False
        self.nodes = []
        """The node of each replica, by rank. An empty name is one that has none yet."""
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        self._rpc = grpc.server(ThreadPoolExecutor(2))
        beaker_pb2_grpc.add_BeakerServicer_to_server(self, self._rpc)
        rpc_port = self._rpc.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        self._rpc.start()
        port, self._stop = serve([web.post("/api/v3/workspaces/workspace-1/experiments", self._create)])
        self.url = f"http://127.0.0.1:{port}"
        authority.cert_pem.write_to_path(folder / "ca.pem")
        config = {"user_token": TOKEN, "agent_address": self.url, "rpc_address": f"127.0.0.1:{rpc_port}"}
        (folder / "config.yml").write_text(json.dumps(config))
        self.env = {
            "BEAKER_CONFIG": folder / "config.yml",
            "BEAKER_WORKSPACE": "team/agents",
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": folder / "ca.pem",
            "no_proxy": "127.0.0.1",
        }

    async def _create(self, request):
        if self.refusal:
            return web.json_response({"message": self.refusal}, status=400)
        self.experiments.append(await request.json())
        return web.json_response({"id": f"experiment-{len(self.experiments)}"})

    def ResolveWorkspaceName(self, request, context):
        if self.is_down:
            context.abort(grpc.StatusCode.UNAVAILABLE, "down")
        if dict(context.invocation_metadata())["authorization"] != f"bearer {TOKEN}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid token")
        if (request.owner_name, request.workspace_name) != ("team", "agents"):
            context.abort(grpc.StatusCode.NOT_FOUND, "not found")
        return pb2.ResolveWorkspaceNameResponse(workspace_id="workspace-1")

    def GetUser(self, request, context):
        return pb2.GetUserResponse(user=pb2.User(name="ada"))

    def ListSecrets(self, request, context):
        return pb2.ListSecretsResponse(secrets=[pb2.Secret(name=name) for name in self.secrets])

    def GetWorkload(self, request, context):
        ranks = reversed(range(len(self.nodes)))
        tasks = [pb2.Task(id=str(rank), system_details={"replica_group_details": {"rank": rank}}) for rank in ranks]
        experiment = pb2.Experiment(id=request.workload_id, tasks=tasks)
        return pb2.GetWorkloadResponse(workload=pb2.Workload(experiment=experiment))

    def ResolveOrganizationName(self, request, context):
        return pb2.ResolveOrganizationNameResponse(organization_id="organization-1")

    def ListJobs(self, request, context):
        rank = request.options.task_id
        placed = {"node_id": f"node-{rank}"} if self.nodes[int(rank)] else None
        return pb2.ListJobsResponse(jobs=[pb2.Job(id=f"job-{rank}", task_id=rank, assignment_details=placed)])

    def GetNode(self, request, context):
        return pb2.GetNodeResponse(node=pb2.Node(hostname=self.nodes[int(request.node_id.removeprefix("node-"))]))

    def close(self):
        self._rpc.stop(0).wait()
        self._stop()
