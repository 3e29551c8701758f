"""An agent that uses the Responses API, through the `openai` package."""

import subprocess
import sys

from openai import OpenAI

client = OpenAI()
tools = [{"type": "custom", "name": "bash", "description": "Run a command."}]
items = [{"role": "user", "content": sys.stdin.read()}]
while True:
    response = client.responses.create(model="policy", input=items, tools=tools, store=False)
    items += response.output
    calls = [item for item in response.output if item.type == "custom_tool_call"]
    if not calls:
        break
    for call in calls:
        output = subprocess.run(["bash", "-c", call.input], capture_output=True, text=True, check=False)
        items.append(
            {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output.stdout + output.stderr}
        )
