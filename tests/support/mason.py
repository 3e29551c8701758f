"""A stand-in for open-instruct's mason.py. It takes the same flags, treats the command as roughly, and saves both."""

import argparse
import json
import os
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--cluster", nargs="+", required=True)
for name in ("hostname", "beaker_datasets"):
    parser.add_argument(f"--{name}", nargs="+")
for name in ("workspace", "budget", "image", "description", "task_name", "priority", "min_runtime", "timeout"):
    parser.add_argument(f"--{name}")
for name in ("num_nodes", "gpus", "max_retries"):
    parser.add_argument(f"--{name}", type=int)
for name in ("env", "secret"):
    parser.add_argument(f"--{name}", action="append", default=[])
for name in ("preemptible", "pure_docker_mode", "no_auto_dataset_cache"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--shared_memory")

if __name__ == "__main__":
    split = sys.argv.index("--")
    flags, words = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    assert "--" not in words, "that would be a second task"
    command = " ".join(f"'{word}'" if "{" in word or "</" in word else word for word in words)
    assert "accelerate" not in command and "--num_processes" not in command, "taken for a launch of Accelerate"
    with open(os.environ["MASON_SAVES_TO"], "w") as file:
        json.dump(vars(flags) | {"command": f"WANDB_PROJECT=agents {command}"}, file)
