"""Environments: what an episode does with its task, sandbox and policy."""
