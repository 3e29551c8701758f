"""A terminal with its own loop, in which the model gets one command. Use `--env.kind one_shot:OneShot`."""

import sandloop


class OneShot(sandloop.Terminal):
    async def play(self, generate):
        ask = {"role": "system", "content": "Reply with one line of bash, and nothing else."}
        reply = await generate([ask, *self.task.messages], stop=["\n"])
        await self.bash(reply.text)
