"""Commands that need no learner."""
