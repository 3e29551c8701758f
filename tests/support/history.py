"""What must hold of a run folder of the `scripted` fixture, whatever died on the way."""

from collections import Counter, defaultdict


def assert_whole_history(run, steps, right="42"):
    """Each step once, each group with one fate, and each trained episode in one step."""
    assert [row["training_step"] for row in run.metrics if row["training_step"]] == list(range(1, steps + 1))
    assert run.metrics[-1]["episode"] == len(run.episodes("step-*"))
    rows = run.episodes("step-*") + run.episodes("untrained-*")
    assert set(Counter(row["episode_id"] for row in rows).values()) == {1}
    fates = defaultdict(set)
    for row in rows:
        # A trained group may have lost some of its episodes.
        fates[int(row["group_id"][1:])].add((row["task_id"], row["fate"]))
    assert sorted(fates) == list(range(1, len(fates) + 1))
    for settled in fates.values():
        assert len({task for task, _ in settled}) == 1
        assert len(settled) == 1 or {fate for _, fate in settled} == {"trained", "excluded"}
    assert all(row["reward"] == (right in row["turns"][0]["command"]) for row in run.episodes("step-*"))
    return {number: next(iter(settled))[0] for number, settled in fates.items()}


def assert_each_task_once(run, steps):
    """But for those of stale groups, which are run again."""
    task_of = assert_whole_history(run, steps)
    stale = {int(row["group_id"][1:]) for row in run.episodes("untrained-*") if row["fate"] == "stale"}
    assert set(Counter(task for number, task in task_of.items() if number not in stale).values()) == {1}
