"""The `checkpoint` section."""

from pydantic import Field

from actors.settings import Delay, Duration, Settings


class CheckpointSettings(Settings):
    enabled: bool = Field(True, description="Save checkpoints: on schedule, at the end, and when the run is stopped.")
    every: int = Field(50, ge=0, description="Steps between checkpoints; 0 leaves it to `interval`.")
    interval: Duration = Field(1800, description="The first step that ends this long after a checkpoint saves one too.")
    keep: int = Field(2, ge=1, description="How many stay. An old one goes only once the new one is whole.")
    grace: Delay = Field(120, description="How long Ctrl-C or SIGTERM waits for a training step, in order to save it.")
    resumes: int = Field(
        3, ge=0, description="How often a run resumes by itself from one checkpoint, if a learner dies."
    )
