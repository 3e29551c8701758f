"""Runs a terminal task's hidden tests so that only the agent's work can move their result.

`baseline.py` notes how the sandbox was after its set-up. `run.py` runs the tests once, in the folders that `hiding.py`
chooses and with `guard/` as their Python's `sitecustomize`. `grader.py` turns that run into a score, and settles its
doubts in a sandbox from `controls.py`. `scorecard.py` adds up the scores of an episode's steps.

A trick that could also be honest work has no effect, and is not punished. The tests ignore an agent's module that
shadows another, unless the instruction asks for it or the task began with it. A plug-in that the agent installed loads
only if the task names it or it is known to be harmless. The agent's pytest hooks and test selections work only if the
instruction names their file. A replaced program or library is allowed if pip or dpkg installed it, or if the
instruction names it and it is no basic tool such as `cmp`.

A defence that could break an honest solution is left out of that task. Of TermiGen's 3,566 graders, all have their
reward moved, 3,540 have their tests moved, and 920 have the agent's processes ended first.
"""
