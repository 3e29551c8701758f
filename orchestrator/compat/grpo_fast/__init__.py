"""Turns the command line of open-instruct's grpo_fast.py into settings. `table.py` holds all that is known of it."""
