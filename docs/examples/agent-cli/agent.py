"""A small agent. It reads its task from stdin, asks an OpenAI-compatible API for commands, and runs them.

sandloop starts it inside each episode's sandbox, and sets the two variables that lead it to the model in training.
"""

import json
import os
import re
import subprocess
import sys
import urllib.request

# So small a model needs examples.
EXAMPLES = {
    "Show the first 3 lines of notes.txt.": "head -n 3 notes.txt",
    "Make a folder named build.": "mkdir build",
    "Copy data.log to data.bak.": "cp data.log data.bak",
}


def ask(messages):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "policy", "messages": messages}).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


messages = [{"role": "system", "content": "You are a Linux shell assistant. Reply with one bash command."}]
for question, command in EXAMPLES.items():
    messages.append({"role": "user", "content": question})
    messages.append({"role": "assistant", "content": f"```bash\n{command}\n```"})
messages.append({"role": "user", "content": sys.stdin.read()})

while True:
    reply = ask(messages)
    block = re.search(r"```\w*\n(.*?)```", reply["content"] or "", re.DOTALL)
    if not block:
        break
    result = subprocess.run(["bash", "-c", block[1]], capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        break
    messages += [reply, {"role": "user", "content": f"That failed:\n{result.stderr[:200]}"}]
