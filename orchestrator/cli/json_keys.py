"""What each command's `--help` says of the object that `--json` prints. Scripts rely on these names."""

_TRAINING = "Its keys are steps, run_dir, model, held_out_before, held_out_after, set_aside and seconds."
_LAUNCH = "It has the keys name, run_dir and app, and what was sent."

JSON_KEYS = {
    "training:train": _TRAINING,
    "training:grpo_fast": _TRAINING,
    "training:evaluate": (
        "Its keys are episodes, excluded, mean_reward (null without a score), pass_at, tasks, left_out, reward_parts, "
        "environments and run_dir."
    ),
    "tasks:check": (
        "Its keys include tasks, sound, unproven, ok (those two together), broken, warnings, without_solution and "
        "skipped."
    ),
    "tasks:play": "Its keys include turns, reward, outcome, blame and grader.",
    "images:build": (
        "Its keys are tasks, images, ready, built, failed (each with tasks, blame and why), skipped, evicted and "
        "seconds."
    ),
    "images:list_": "Its keys are cache_dir, images, failed, missing (tasks with no cached image), bytes and limit.",
    "images:prune": "Its keys are removed, in_use, freed_bytes and bytes.",
    "sandboxes:doctor": "Its keys include ok, steps and fix.",
    "sandboxes:janitor": "Its keys include found, destroyed and failed.",
    "sandboxes:loadtest": (
        "Its keys include episodes, episodes_per_s, window, wrong_rewards, recovered, restarted, excluded, leaked, "
        "create_p95, exec_p95, failures and passed."
    ),
    "launch:ray": _LAUNCH,
    "launch:beaker": _LAUNCH,
    "reports:cost": (
        "Its keys include sandbox_hours, usd, parts (used, idle, leaked, unsplit), price_is_a_guess, prices, "
        "sandboxes, leaked_sandboxes, maybe_still_running, unswept, strays, state and warnings. For a service, "
        "`clients` has each client's sandboxes, sandbox_hours and usd, by its name."
    ),
    "reports:failures": (
        "Each item of `runs` has the keys state, episodes, excluded, recovered, restarted, outcomes, ended_by, kinds, "
        "worst_tasks, worst_images, worst_hosts, hosts_are_workers and set_aside. `kinds` gives each kind's count, "
        "rate and example, by class. For a service, `clients` has each client's episodes, excluded, cancelled, "
        "failed_rollouts and kinds, by its name."
    ),
    "reports:report": (
        "For one run, its keys include path, state, verdict (limited_by, setting, remedy, findings), episodes_stored, "
        "episodes_listed, transcripts, notes, branch (source, step) and changes (step, setting, old, new). `tasks` "
        "counts those that are solved, nearly_solved, learning, out_of_reach, barely_tried and not_yet_tried. For a "
        "service, each item of `clients` has name, model, rollouts (by status), episodes, excluded, mean_reward, "
        "slot_wait_s, rollout_p50_s, rollout_p95_s, sandbox_hours, usd and left. For several runs, the keys are path, "
        "runs, target, settings (a value for each run) and notes. Each item of `runs` has name, run_dir, state, steps, "
        "episodes_spent, episodes_to_target, seconds, usd, tasks, branch, changes, and the curves held_out and "
        "training_reward (step, episodes, value)."
    ),
}
"""By the `function` that runs the command."""
