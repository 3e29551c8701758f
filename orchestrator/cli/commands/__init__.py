"""A module for each command, named after it. Its `run(arguments, overrides)` returns a `Result`.

Only the chosen one is imported, so no command waits for another's libraries. The flags are in `cli/parser.py`.
"""
