"""`sandloop serve`: the rollout core behind HTTP, for trainers that are not ours.

The service has no scheduler of its own. A request passes `guard.py` and `routes.py` to `service.py`. Once it is
accepted, `rollouts.py` gives it straight to the rollout core, and it waits in the pool, whose slots the clients share.
A rollout shows a final status only once its result is in `database.py`.
"""
