"""An environment in which the model may correct a wrong command, for half the reward."""

import re

import sandloop

SYSTEM_PROMPT = "You are a Linux shell assistant. Reply with one bash command."
# So small a model needs examples.
EXAMPLES = {
    "Show the first 3 lines of notes.txt.": "head -n 3 notes.txt",
    "Count the bytes in data.log.": "wc -c data.log",
    "Show the last 2 lines of list.md.": "tail -n 2 list.md",
}


def opening(task):
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    for question, command in EXAMPLES.items():
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": f"```bash\n{command}\n```"})
    return [*messages, *task.messages]


async def rollout(task, sandbox, generate):
    """Plays one episode. Only the key `reward` is trained on, and each other key becomes a metric."""
    name = task.data["file"]
    await sandbox.upload({name: sandloop.File(task.data["contents"].encode())})
    messages = opening(task)
    for tries in (1, 2):
        reply = await generate(messages, stop_after_block=True)
        block = re.search(r"```\w*\n(.*?)```", reply.text, re.DOTALL)
        # What the model wrote runs only in the sandbox.
        result = await sandbox.run(block[1] if block else reply.text, timeout=4)
        # `wc` prints the file's name after the count.
        if result.text.replace(name, "").strip() == task.data["expected"]:
            return {"reward": 1 / tries, "solved": True, "tries": tries}
        hint = f"That was wrong. It printed:\n{result.text[:100]}\n{task.data['prompt']}"
        messages += [reply.message, {"role": "user", "content": hint}]
    return {"reward": 0, "solved": False, "tries": 2}
