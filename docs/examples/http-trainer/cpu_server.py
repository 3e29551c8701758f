"""The three routes of a vLLM server that this project uses, for a CPU. Usage: python cpu_server.py MODEL PORT"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, DynamicCache

model_name, port = sys.argv[1:]


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def sample(model, request):
    """Yields each token with its log-probability, which reflects the temperature."""
    new_ids = request["prompt"]
    cache = DynamicCache()
    for _ in range(request["max_tokens"]):
        logits = model(torch.tensor([new_ids]), past_key_values=cache, logits_to_keep=1).logits[0, -1]
        candidates = logits.topk(request["top_k"] or len(logits))
        distribution = torch.distributions.Categorical(logits=candidates.values / request["temperature"])
        choice = distribution.sample()
        token = int(candidates.indices[choice])
        yield token, float(distribution.log_prob(choice))
        if token in request.get("stop_token_ids", []):
            return
        new_ids = [token]


class Routes(BaseHTTPRequestHandler):
    """Answers one request at a time."""

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": model_name}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/collective_rpc":
            self.server.model = load(request["kwargs"]["weights_path"])
            self.answer("{}")
            return
        tokens, logprobs = zip(*sample(self.server.model, request), strict=True)
        event = {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]}
        self.answer(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    def log_message(self, *_):
        """A line for each request would bury the trainer's output."""


class Server(HTTPServer):
    request_queue_size = 128
    model = load(model_name)


Server(("127.0.0.1", int(port)), Routes).serve_forever()
