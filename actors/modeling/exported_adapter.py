"""The `adapter` folder of an export, and whether the model that it was trained on is still there. Needs no torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings

FOLDER = "adapter"
"""Not the export's own folder, where transformers would add the adapter to weights that already have it."""
_BASE_FILES = "base_files.json"


def _weight_files(folder: str) -> dict[str, list[int]]:
    """The size and the time of each. They tell if another model has since been saved there."""
    paths = (path for path in Path(folder).glob("*") if path.suffix in (".safetensors", ".bin"))
    return {path.name: [path.stat().st_size, int(path.stat().st_mtime)] for path in paths}


def _snapshot(model: ModelSettings) -> Path | None:
    """The folder in which this machine caches a model of the Hub. It is named after the commit."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    return Path(config).parent if isinstance(config, str) else None


def pinned(model: ModelSettings) -> ModelSettings:
    """The same model, named so that it is still the same from another folder, or once its branch has moved."""
    if Path(model.name).is_dir():
        return model.for_actors()
    snapshot = _snapshot(model)
    return model.model_copy(update={"revision": snapshot.name}) if snapshot else model


def note_base(folder: Path, base: str) -> None:
    (folder / _BASE_FILES).write_text(json.dumps(_weight_files(base)))


@dataclass(frozen=True)
class ExportedAdapter:
    """An adapter in peft's format, as a learner wrote it beside the merged weights."""

    folder: str
    base: ModelSettings
    base_files: dict[str, list[int]]
    """Empty if the base is a model of the Hub, which its commit identifies."""
    rank: int
    scale: float
    modules: tuple[str, ...]

    @classmethod
    def of(cls, export: str) -> "ExportedAdapter | None":
        folder = Path(export, FOLDER)
        if not (folder / _BASE_FILES).is_file():
            return None
        try:
            config = json.loads((folder / "adapter_config.json").read_bytes())
            return cls(
                folder=str(folder),
                base=ModelSettings(name=config["base_model_name_or_path"], revision=config["revision"]),
                base_files=dict(json.loads((folder / _BASE_FILES).read_bytes())),
                rank=config["r"],
                scale=config["lora_alpha"] / config["r"],
                modules=tuple(config["target_modules"]),
            )
        except (OSError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise BadInputError(
                f"model.name: the adapter in {folder} cannot be read ({error!r}). "
                "Restore it, or move that folder away to use the merged weights."
            ) from None

    def base_is_at_hand(self) -> bool:
        if Path(self.base.name).is_absolute():
            return _weight_files(self.base.name) == self.base_files
        snapshot = _snapshot(self.base)
        return snapshot is not None and bool(_weight_files(str(snapshot)))
