"""A terminal that penalises each turn whose command fails. Use `--env.kind careful:Careful`."""

import sandloop


class Careful(sandloop.Terminal):
    lowest_reward = -1.0

    async def bash(self, command):
        turn = await super().bash(command)
        if turn.exit_code:
            self.last_reply.add_reward(-0.1)
        return turn
