"""From messages to the exact tokens that are sampled and trained."""
