"""The `engine` section."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.exported_adapter import ExportedAdapter
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.plugins import check_name, resolve
from sandloop.actors.settings import Delay, Duration, Settings, Size


@dataclass(frozen=True)
class EngineTraits:
    """What a kind of engine needs and can do, known without importing it. Other code asks this, not the kind's name."""

    has_model: bool = True
    """It runs the model itself, and so takes GPUs or a share of the cores."""
    needs_model_name: bool = True
    weights: Literal["tensors", "external", "ignored"] = "tensors"
    """How it gets new weights: from us, from its owner (so our learner cannot train it), or not at all."""
    needs_url: bool = False
    extra: str | None = None
    """The extra of sandloop that must be installed for it."""
    can_broadcast: bool = False
    """It can receive weights over NCCL."""
    built_in_model: bool = False
    """It is one of ours that runs the model, and so is an `AdapterServer` and a `WeightReader`."""
    allows_tensor_parallel: bool = True
    has_tokens: bool = True
    """False for a chat API. `model.name` is then no Hugging Face model, and its episodes cannot be trained on."""
    key_variable: str | None = None
    """The environment variable that holds the key of its server."""


_BUILT_IN = {
    "vllm": (
        "sandloop.actors.engines.vllm:VllmEngine",
        EngineTraits(extra="vllm", can_broadcast=True, built_in_model=True),
    ),
    "transformers": (
        "sandloop.actors.engines.transformers:TransformersEngine",
        EngineTraits(allows_tensor_parallel=False, built_in_model=True),
    ),
    "server": (
        "sandloop.actors.engines.server:ServerEngine",
        EngineTraits(has_model=False, weights="external", needs_url=True, key_variable="VLLM_API_KEY"),
    ),
    "api": (
        "sandloop.actors.engines.api:ApiEngine",
        EngineTraits(
            has_model=False,
            weights="external",
            needs_url=True,
            extra="openai",
            has_tokens=False,
            key_variable="OPENAI_API_KEY",
        ),
    ),
    "scripted": (
        "sandloop.actors.engines.scripted:ScriptedEngine",
        EngineTraits(has_model=False, needs_model_name=False, weights="ignored"),
    ),
}
ENGINES = {kind: target for kind, (target, _) in _BUILT_IN.items()}
"""Each built-in kind's class, as `package.module:Name`."""
# `auto` has what `vllm` and `transformers` have in common.
_TRAITS = {kind: traits for kind, (_, traits) in _BUILT_IN.items()} | {"auto": EngineTraits()}
# An engine of the user's own may get its model from anywhere.
_PLUGIN_TRAITS = EngineTraits(needs_model_name=False)


class EngineSettings(Settings):
    """Which engine samples the replies, how many of it there are, and how they get new weights."""

    kind: Annotated[str, AfterValidator(lambda name: check_name(name, ENGINES))] = Field(
        "auto",
        description="What samples. `auto` is `vllm` on GPUs and `transformers` otherwise. `server` uses a running vLLM "
        "server, whose weights sandloop cannot update. `api` calls a chat API, which gives no tokens and so can only "
        "evaluate. `scripted` replies from `engine.script`, for tests. `package.module:Name` is a class of your own.",
    )
    count: int = Field(1, ge=1, description="How many engines sample from the model.")
    tensor_parallel: int = Field(1, ge=1, description="GPUs of one node that each vLLM engine takes.")
    share_gpu: bool = Field(
        False,
        description="Put each engine on a learner's GPU, where it keeps `gpu_memory_utilization` of the memory for "
        "the whole run.",
    )
    max_requests: int = Field(256, ge=1, description="Requests that one engine works on at a time.")
    cache_size: Size = Field(
        2 << 30, description="The memory for the KV cache. vLLM on a GPU uses `gpu_memory_utilization` instead."
    )
    cache_tokens: int | None = Field(
        None,
        ge=0,
        description="Once one engine's episodes have more tokens than this, the youngest are paused. Unset: what the "
        "engine says that its cache holds. 0 pauses none. `server` pauses none until you set this to the KV cache "
        "size in the server's log, divided by `engine.count`. Episodes of `api`, or of a service's clients, are never "
        "paused.",
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="vLLM's share of its GPU's memory. Unset: 0.9, or 0.3 with `share_gpu`."
    )
    timeout: Duration = Field(
        600,
        description="An engine that makes no progress, or loads weights, for this long is replaced. For `api`, it is "
        "how long a request is retried.",
    )
    weight_sync: Literal["auto", "nccl", "object_store"] = Field(
        "auto",
        description="How whole weights reach the engines. `auto` is `nccl` for vLLM on GPUs of its own. A LoRA "
        "adapter always goes through the object store. That store needs room for one copy on the first learner's "
        "node, and on each engine's.",
    )
    max_drift: float | None = Field(
        None,
        gt=0,
        description="The run stops if, after a sync, an engine's log-probabilities differ from the learner's by this "
        "much on average. Unset: 0.01 in float32, 0.3 in bfloat16.",
    )
    url: str | None = Field(
        None,
        pattern="^https?://",
        description="For `server`: a running vLLM server. `VLLM_API_KEY` is sent to it. "
        "For `api`: an OpenAI-compatible API. `OPENAI_API_KEY` is sent to it.",
    )
    served_name: str | None = Field(
        None,
        description="For `server` and `api`: what the server calls the model, such as a LoRA adapter's name. Unset: "
        "`model.name`.",
    )
    script: list[str | Annotated[list[str], Field(min_length=1)]] = Field(
        [],
        description="For `scripted`: a list with the reply for each turn, or with several replies to draw from. The "
        "last item repeats.",
    )
    latency: Delay = Field(0, description="For `scripted`: the time that a reply takes.")
    options: dict[str, Any] = Field(
        {},
        description="Further arguments of vLLM's `AsyncEngineArgs`, or of your own engine. "
        "For `api`: further fields of each request, such as `reasoning_effort`.",
    )

    @property
    def traits(self) -> EngineTraits:
        return _TRAITS.get(self.kind, _PLUGIN_TRAITS)

    def provides(self, method: Literal["load_adapter", "weight_digests"]) -> bool:
        """Whether the engine has this method of `syncing.py`. For a user's own, that imports its class."""
        if self.kind in _TRAITS:
            return self.traits.built_in_model
        return hasattr(resolve("engine.kind", self.kind, ENGINES), method)

    def resolved(self, on_gpus: bool, training: bool) -> "EngineSettings":
        """These settings, with each `auto` replaced by what it means on this hardware."""
        kind = self.kind
        if kind == "auto":
            kind = "vllm" if on_gpus else "transformers"
        traits = _TRAITS.get(kind, _PLUGIN_TRAITS)
        # NCCL refuses two ranks on one GPU.
        can_broadcast = on_gpus and traits.can_broadcast and not self.share_gpu
        if self.weight_sync == "nccl" and training and not can_broadcast:
            raise BadInputError("engine.weight_sync: nccl needs vLLM engines on GPUs of their own.")
        if self.tensor_parallel > 1 and not traits.allows_tensor_parallel:
            raise BadInputError(f"engine.tensor_parallel: the {kind} engine cannot be split. Use vllm.")
        broadcasts = can_broadcast and training and self.weight_sync != "object_store"
        return self.model_copy(update={"kind": kind, "weight_sync": "nccl" if broadcasts else "object_store"})

    @property
    def memory_share(self) -> float:
        return self.gpu_memory_utilization or (0.3 if self.share_gpu else 0.9)


@dataclass(frozen=True)
class AdapterSpec:
    """The LoRA adapter that an engine computes beside the model's weights."""

    rank: int
    modules: tuple[str, ...] = ()
    """As in `learner.lora_modules`."""
    exported: ExportedAdapter | None = None
    """If set, the engine starts with this adapter on its base, in place of the export's merged weights."""


@dataclass(frozen=True)
class EngineSpec:
    """All that an engine is constructed with. The driver makes one, and sends it to each engine's actor."""

    settings: EngineSettings
    model: ModelSettings
    hardware: Hardware
    max_tokens: int
    """The longest conversation that it will be sent."""
    temperature: float = 1.0
    key: str | None = field(default=None, repr=False)
    """For its server. It comes from the driver's environment, which a node of a cluster does not have."""
    adapter: AdapterSpec | None = None
    follows_learner: bool = False
    """Whether a learner of ours sends it weights, and checks them."""

    @property
    def first_weights(self) -> ModelSettings:
        """The model whose weights it loads at the start."""
        if self.adapter and self.adapter.exported:
            base = self.adapter.exported.base
            return self.model.model_copy(update={"name": base.name, "revision": base.revision})
        return self.model

    @property
    def takes_broadcasts(self) -> bool:
        """An adapter is too small to need one."""
        return self.settings.weight_sync == "nccl" and self.adapter is None
