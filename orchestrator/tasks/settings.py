"""The `tasks` section."""

from pydantic import Field

from actors.settings import Settings, Size


class TaskSettings(Settings):
    path: str = Field("", description="A task file, folder or archive, a Hub dataset's name, or `builtin:NAME`.")
    split: str = Field("train", description="Which files to read from a dataset that has several splits.")
    subset: str | None = Field(None, description="Which folder to read from a dataset that has several.")
    data: str | None = Field(
        None, description="The task folders of tmax rows. Unset: `task-data.tar.gz` beside the rows."
    )
    limit: int | None = Field(None, ge=1, description="Use only the first so many tasks.")
    max_size: Size = Field(4 << 30, description="The most that one task file or archive may hold, unpacked.")
    max_task_size: Size = Field(256 << 20, description="The most that one task's files, or one line, may hold.")
