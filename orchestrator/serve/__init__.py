"""`sandloop serve`: the rollout core behind HTTP, for trainers that are not ours."""
