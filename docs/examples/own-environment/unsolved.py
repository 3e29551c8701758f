"""A task sampler. To try it, add `--grpo.sampler unsolved:Unsolved` to `sandloop train`."""

import random


class Unsolved:
    """Draws a task less often the more of its episodes have passed."""

    def __init__(self, tasks, seed):
        self.tasks = tasks
        self.random = random.Random(seed)
        self.passes = {task.id: 0 for task in tasks}

    def draw(self, set_aside):
        weights = [1 / (1 + self.passes[task.id]) for task in self.tasks]
        return self.random.choices(self.tasks, weights)[0]

    def observe(self, group):
        self.passes[group.task.id] += sum(episode.reward == 1 for episode in group.episodes)

    def state(self):
        return self.passes

    def restore(self, state):
        self.passes.update(state)
