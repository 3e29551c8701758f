"""The process behind `WandbSink`. It reads the arguments of `wandb.init`, then a line for each step."""

import json
import sys


def main() -> None:
    import wandb

    with wandb.init(**json.loads(sys.stdin.readline())) as run:
        run.define_metric("training_step")
        run.define_metric("*", step_metric="training_step")
        for line in sys.stdin:
            run.log(json.loads(line))


if __name__ == "__main__":
    main()
