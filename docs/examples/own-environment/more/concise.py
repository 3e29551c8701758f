"""A reward function that penalises each long reply. Use `--env.reward concise:reward`."""


def reward(reward, replies):
    return {"reward": reward, "turn_rewards": [-0.1 if reply.sampled_tokens > 100 else 0 for reply in replies]}
