"""Chooses a dataset's files, in a folder or on the Hugging Face Hub.

CSV and TSV files are read only if there are no JSON or Parquet rows. Archives are read only if there are no task
folders, and no rows other than an `index`, `manifest` or `metadata` file.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.tasks.archives import ARCHIVE_SUFFIXES
from sandloop.orchestrator.tasks.csv_rows import TABLE_SUFFIXES
from sandloop.orchestrator.tasks.settings import TaskSettings
from sandloop.orchestrator.tasks.task_folders import MARKER

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
TASK_DATA = "task-data.tar.gz"
_ROW_SUFFIXES = (".parquet", ".jsonl", ".json", ".jsonl.gz", ".json.gz", ".ndjson", ".ndjson.gz")
TASK_FILE_SUFFIXES = _ROW_SUFFIXES + TABLE_SUFFIXES + ARCHIVE_SUFFIXES
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "state.json", "metadata.json")
_SPLITS = {"train", "test", "validation", "valid", "dev", "prompt"}
_LIST_OF_ARCHIVES = re.compile(r"(?<![^/])(index|manifest|metadata)\.[^/]*\Z", re.IGNORECASE)
# An archive may be named for its task, as `dev-server.tar.gz` is. So only a whole name, or one of a shard, is a split.
_ARCHIVES_SPLIT = re.compile(r"(?<![^/])(train|test|validation|valid|dev)([-_]\d+-of-\d+)?(/|\.[a-z0-9.]+\Z)")


def _ending_in(suffixes: tuple[str, ...], names: Sequence[str]) -> list[str]:
    found = []
    for name in sorted(names):
        parts = name.lower().split("/")
        is_hidden = any(part.startswith(".") or part == "__macosx" for part in parts)
        if parts[-1].endswith(suffixes) and parts[-1] not in _NOT_ROWS and not is_hidden:
            found.append(name)
    return found


def choose_files(names: Sequence[str], where: str, settings: TaskSettings, has_task_data: bool) -> list[str]:
    """A dataset's files of rows, or else its archives, that belong to `tasks.subset` and `tasks.split`."""
    archives = [] if has_task_data or settings.folders else _ending_in(ARCHIVE_SUFFIXES, names)
    if archives:
        names = [name for name in names if not _LIST_OF_ARCHIVES.search(name)]
    rows = _ending_in(_ROW_SUFFIXES, names)
    # Beside other rows or task folders, a table is more often a note about them.
    if not rows and not has_task_data:
        rows = _ending_in(TABLE_SUFFIXES, names)
    if archives and not rows:
        return _choose_archives(archives, where, settings)
    return _choose_row_files(rows, where, settings)


def _choose_archives(archives: list[str], where: str, settings: TaskSettings) -> list[str]:
    """A subset is a folder at any depth. Without one, every folder is read, as with task folders."""
    if settings.subset:
        inside = [name for name in archives if name.startswith(f"{settings.subset.strip('/')}/")]
        if not inside:
            known = ", ".join(sorted({name.rpartition("/")[0] for name in archives if "/" in name}))
            raise BadInputError(f"{where}: set tasks.subset to one of its folders ({known or 'it has none'}).")
        archives = inside
    matches = {name: _ARCHIVES_SPLIT.search(name.lower()) for name in archives}
    splits = {name: match[1] for name, match in matches.items() if match}
    known_splits = sorted(set(splits.values()))
    split = settings.split.lower()
    if len(known_splits) < 2:
        return archives
    if split not in known_splits:
        raise BadInputError(f"{where}: has no {split} split. Set tasks.split to one of: {', '.join(known_splits)}.")
    return [name for name in archives if splits.get(name, split) == split]


def _choose_row_files(files: list[str], where: str, settings: TaskSettings) -> list[str]:
    words = {name: set(re.split(r"[^a-z0-9]+", name.lower())) for name in files}
    top_folders = {name: name.split("/")[0] for name in files if "/" in name}
    subsets = {name: folder for name, folder in top_folders.items() if folder.lower() not in _SPLITS}
    known = sorted(set(subsets.values()))
    if settings.subset in known:
        files = [name for name in files if subsets.get(name) == settings.subset]
    elif len(known) > 1 or settings.subset:
        raise BadInputError(f"{where}: set tasks.subset to one of its subsets ({', '.join(known) or 'it has none'}).")
    splits = sorted({word for name in files for word in words[name] & _SPLITS})
    chosen = [name for name in files if settings.split.lower() in words[name]]
    if not chosen and (len(splits) > 1 or settings.split.lower() not in ("train", "test")):
        raise BadInputError(f"{where}: has no {settings.split} split. Set tasks.split to one of: {', '.join(splits)}.")
    return chosen or files


def download_dataset(name: str, settings: TaskSettings) -> tuple[list[Path], Path | None]:
    """The chosen files, and tmax's archive of task folders if there is one. The Hub's cache holds only whole files."""
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        names = list_repo_files(name, repo_type="dataset")
        roots = tuple({marker.string[: marker.start()] for marker in map(MARKER.search, names) if marker} - {""})
        outside = [file for file in names if not file.startswith(roots)]
        wanted = choose_files(outside, name, settings, TASK_DATA in names)
        if roots and not wanted and TASK_DATA not in names:
            raise BadInputError(
                f"{name}: it holds task folders, which are not read from the Hub. Run `hf download {name} "
                "--repo-type dataset --local-dir FOLDER`, and give FOLDER."
            )
        files = [Path(hf_hub_download(name, file, repo_type="dataset")) for file in wanted]
        task_data = Path(hf_hub_download(name, TASK_DATA, repo_type="dataset")) if TASK_DATA in names else None
    except BadInputError:
        raise
    except Exception as error:  # The client's errors have no common base.
        raise _not_found(name, "such dataset", error) from None
    return files, task_data


def download_task_data(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, TASK_DATA, repo_type="dataset"))
    except Exception as error:
        raise _not_found(f"tasks.folders: {name}", f"{TASK_DATA} of that dataset", error) from None


def _not_found(name: str, what: str, error: Exception) -> BadInputError:
    reason = (str(error) or repr(error)).splitlines()[0]
    return BadInputError(f"{name}: no such file or folder, and the Hub gave no {what} ({reason}).")
