"""The process behind `WandbSink`. Its first line of input is the arguments of `wandb.init`; each later one is a step."""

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
