"""Runs a terminal task's hidden tests so that only the agent's work can move their result.

`baseline.py` notes how the sandbox was after its set-up. `run.py` runs the tests once, in the folders that `hiding.py`
chooses and with `guard/` as their Python's `sitecustomize`. `grader.py` turns that run into a score, and settles its
doubts in a sandbox from `controls.py`. `scorecard.py` adds up the scores of an episode's steps.
"""
