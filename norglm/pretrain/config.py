"""The recipe of `norglm pretrain` and `norglm plan`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, ValidationInfo, field_validator, model_validator

from norglm.config.base import Config, ConfigTree, Count, Fixed, FixedByContent, Free, Location, Replaces
from norglm.config.loader import read_config_tree
from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.hardware import Device
from norglm.harness.validation_config import BenchmarkValidationConfig
from norglm.models.architecture import ArchitectureConfig, ContextConfig, ModelDimensions
from norglm.models.rope_config import RopeConfig
from norglm.pretrain import scaling
from norglm.run.branch_point import SNAPSHOT_DIRECTORY
from norglm.run.config import Precision
from norglm.shards.mixture import MixturePhase, MixtureWeightsConfig, ShuffleUnit
from norglm.training.checkpoint.paths import list_checkpoint_steps
from norglm.training.config import OptimizerConfig, TrainConfig, TrainingRecipe

# The keys that may be `auto`, each after those that its rule depends on.
_DERIVABLE_KEYS = (("train", "batch_size"), ("optimizer", "lr"), ("optimizer", "weight_decay"))


class PretrainTrainConfig(TrainConfig):
    tokens: Free[Annotated[Count | None, Replaces("steps")]] = None
    """The length of the run in tokens, rounded up to a full step. It replaces an inherited `steps`."""
    micro_batch: Free[Count] = 4
    """The maximum number of sequences in one forward pass on one device."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if not (self.steps or self.tokens):
            raise ValueError("set steps or tokens")
        return self


class PretrainOptimizerConfig(OptimizerConfig):
    embedding_lr_scale: float = Field(1, gt=0, le=1000)
    """The factor by which the learning rate of the token and position embeddings exceeds `lr`. It also applies to a
    tied output layer. Their weight decay is not scaled."""


class PretrainValidationConfig(BenchmarkValidationConfig):
    batches: Annotated[Count, Replaces("sequences")] = 8
    """The number of global batches of validation sequences. It replaces an inherited `sequences`."""
    sequences: Count | None = None
    """The number of validation sequences, whatever the batch size. It overrides `batches`."""


class EmbeddingsConfig(Config):
    init: Literal["pieces", "random"] = "pieces"
    """How the embeddings of a new tokenizer are initialised: `pieces` averages the old embeddings of each token's
    text, and `random` samples them."""
    alone_steps: int = Field(0, ge=0)
    """The number of initial steps that update only the embeddings."""


class PhaseConfig(MixtureWeightsConfig):
    from_step: Annotated[Count | None, Replaces("from_tokens")] = None
    """The first step of the phase. A phase also takes the keys of `weights`, which replace the previous weights."""
    from_tokens: Annotated[Count | None, Replaces("from_step")] = None
    """The number of tokens trained on before the phase starts. Set either this or `from_step`."""

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.from_step is None) == (self.from_tokens is None):
            raise ValueError("set one of from_step and from_tokens")
        return self


class BranchConfig(Config):
    run: Location | None = None
    """The pretraining run to [branch](experiments.md#branches) from. `train.steps` includes its steps."""
    step: Count | None = None
    """The step of its checkpoint that has the weights, the optimizer state and the data position to start from."""

    @model_validator(mode="after")
    def _check_completeness(self) -> Self:
        if (self.run is None) != (self.step is None):
            raise ValueError("set both run and step")
        return self


class PlanConfig(Config):
    gpu: str = "cpu"
    """The name of the device that `norglm plan` assumes. Training ignores it."""
    gpus: Count = 1
    """The number of GPUs that `norglm plan` assumes."""


class PretrainRecipe(TrainingRecipe):
    stage: Literal[Stage.PRETRAIN] = Stage.PRETRAIN
    data: FixedByContent[Location]
    """The directory of a prepared corpus."""
    weights: Fixed[MixtureWeightsConfig] = MixtureWeightsConfig()
    phases: FixedByContent[dict[str, PhaseConfig | None]] = {}
    shuffle: Fixed[ShuffleUnit] = "sequences"
    """What each epoch [shuffles](pretraining.md#repeated-data): `sequences` reorders the same sequences, and
    `documents` also reorders the documents before they are split into sequences."""
    document_masking: Fixed[bool] = False
    """Whether training [restricts attention](pretraining.md#document-masking) to each token's own document."""
    model: Fixed[Location | None] = None
    """The model for [continued pretraining](continued.md): a hub id, a directory or a run. Of `architecture`, only
    `context` then applies."""
    architecture: Fixed[ArchitectureConfig | ContextConfig]
    branch: Fixed[BranchConfig] = BranchConfig()
    rope: Fixed[RopeConfig] = RopeConfig()
    embeddings: Fixed[EmbeddingsConfig] = EmbeddingsConfig()
    train: PretrainTrainConfig
    optimizer: PretrainOptimizerConfig
    activation_checkpointing: Free[bool] = False
    """Whether each block's activations are recomputed in the backward pass."""
    fp8: Fixed[bool] = False
    """Whether the blocks' [matrix multiplications use FP8](pretraining.md#fp8). It needs an H100 or newer."""
    validation: PretrainValidationConfig = PretrainValidationConfig()
    export_precision: Free[Precision] = "fp32"
    """The dtype of the weights in `model/`: `fp32` or `bf16`."""
    plan: Free[PlanConfig] = PlanConfig()
    _derived_keys: tuple[str, ...] = PrivateAttr(())

    @field_validator("architecture", mode="before")
    @classmethod
    def _parse_architecture(cls, value: Any, info: ValidationInfo) -> Any:
        """With `model`, ignore all keys but `context`, since they may be inherited from an extended recipe."""
        if not info.data.get("model"):
            return ArchitectureConfig.model_validate(value)
        if isinstance(value, dict):
            ignored_keys = ArchitectureConfig.model_fields.keys() - ContextConfig.model_fields.keys()
            value = {key: item for key, item in value.items() if key not in ignored_keys}
        return ContextConfig.model_validate(value)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        first_samples = [phase.first_sample for phase in self.get_sorted_phases()]
        if len(set(first_samples)) < len(first_samples):
            raise ValueError("phases should start at different steps, and after step 1")
        if self.embeddings != EmbeddingsConfig() and not self.model:
            raise ValueError("embeddings is for a run that starts from a model. Set model=")
        if self.rope.scaling and not self.model:
            raise ValueError("rope.scaling extends a pretrained model. Set model=, or for a new model rope.theta")
        if self.rope.theta and getattr(self.architecture, "family", None) == "gpt2":
            raise ValueError("rope.theta needs architecture.family llama or qwen3, but it is gpt2")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_auto_values(cls, tree: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Replace each `auto` by a number, so that the stored recipe has the values that the run uses."""
        sections = tree.items() if isinstance(tree, dict) else ()
        section_trees = {name: section for name, section in sections if isinstance(section, dict)}
        auto_keys = [(name, key) for name, key in _DERIVABLE_KEYS if section_trees.get(name, {}).get(key) == "auto"]
        if not auto_keys:
            return validate(tree)._check_branch_length()
        tree = tree | {name: dict(section) for name, section in section_trees.items()}
        for name, key in auto_keys:
            tree[name][key] = 1  # A placeholder, so that the other keys can be validated.
        stored_tree = validate(tree)._read_inherited_tree()
        for name, key in auto_keys:
            tree[name][key] = stored_tree.get(name, {}).get(key) or validate(tree)._derive_value(name, key)
        recipe = validate(tree)._check_branch_length()
        recipe._derived_keys = tuple(f"{name}.{key}" for name, key in auto_keys)
        return recipe

    def _check_branch_length(self) -> Self:
        """Check the length of a branch, which depends on the batch size and so on the resolved `auto` values."""
        if self.branch.step and self.total_steps <= self.branch.step:
            raise ValueError(
                f"the length of a branch includes its parent's steps, so it should exceed branch.step "
                f"{self.branch.step}, but is {self.total_steps} steps. Raise train.steps or train.tokens"
            )
        return self

    def _read_inherited_tree(self) -> ConfigTree:
        """Return the stored recipe whose numbers replace `auto`, or {} if they are to be derived.

        An extended run keeps those of its first launch, and a branch takes its parent's, whatever their new length.
        """
        run_directory = Path(self.out)
        directories = [run_directory] if list_checkpoint_steps(run_directory) else []
        if self.branch.run:
            directories += [Path(self.branch.run), run_directory / SNAPSHOT_DIRECTORY]
        for directory in directories:
            if (directory / "recipe.yaml").is_file():
                return read_config_tree(directory / "recipe.yaml")
        if self.branch.run:
            raise ValueError(f"branch.run should be a pretraining run, but {self.branch.run} has no recipe.yaml")
        return {}

    def _derive_value(self, section: str, key: str) -> Any:
        architecture = self.architecture
        if key == "batch_size":
            return scaling.derive_batch_size(architecture.context, self.train.tokens, self.train.steps)
        if not isinstance(architecture, ArchitectureConfig) or self.optimizer.name != "muon":
            raise ValueError(f"{section}.{key} is auto, whose rule is for Muon on a new model. Set it to a number")
        if key == "lr":
            return scaling.derive_learning_rate(architecture.width, self.tokens_per_step, self.total_tokens)
        block_parameter_count = architecture.compute_dimensions(vocab_size=0).block_parameter_count
        tokens_per_parameter = self.total_tokens / (architecture.layers * block_parameter_count)
        return scaling.derive_weight_decay(self.optimizer.lr, self.total_steps, tokens_per_parameter)

    @property
    def derived_keys(self) -> tuple[str, ...]:
        """The keys whose value was `auto`."""
        return self._derived_keys

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.architecture.context

    @property
    def total_steps(self) -> int:
        return self.train.steps or self._count_steps(self.train.tokens or 0)

    @property
    def total_tokens(self) -> int:
        return self.total_steps * self.tokens_per_step

    @property
    def inherited_steps(self) -> int:
        """The number of steps that the parent of a branch trained, which `total_steps` includes."""
        return self.branch.step or 0

    @property
    def validation_sequence_count(self) -> int:
        return self.validation.sequences or self.validation.batches * self.train.batch_size

    @property
    def total_samples(self) -> int:
        return self.total_steps * self.train.batch_size

    def get_sorted_phases(self) -> list[MixturePhase]:
        """Return `weights` and the entries of `phases`, in the order in which they start."""
        phases = [MixturePhase("weights", 0, self.weights)]
        for name, phase in self.phases.items():
            if phase:
                previous_steps = phase.from_step - 1 if phase.from_step else self._count_steps(phase.from_tokens or 0)
                weights = MixtureWeightsConfig(**phase.model_dump(include=set(MixtureWeightsConfig.model_fields)))
                phases.append(MixturePhase(f"phases.{name}", previous_steps * self.train.batch_size, weights))
        return sorted(phases, key=lambda phase: phase.first_sample)

    def should_compile(self, device: Device, dimensions: ModelDimensions) -> bool:
        if self.compile is not None:
            return self.compile
        # A compiled block saves views of its weights for the backward pass. Under ZeRO 3 that would keep every
        # gathered weight in memory, unless activation checkpointing discards them.
        retains_gathered_weights = self.zero.stage == 3 and not self.activation_checkpointing
        return device.is_gpu and dimensions.is_compilable and not retains_gathered_weights

    def uses_gradient_buffer(self, world_size: int) -> bool:
        """Return whether the gradients are unsharded, as in ZeRO stage 1, and in stage 2 on a single process."""
        is_unsharded = self.zero.stage == 1 or (self.zero.stage == 2 and world_size == 1)
        return is_unsharded and not self.zero.offload

    def check_world_size(self, world_size: int) -> None:
        self.get_micro_batch_size(world_size)

    def list_world_sizes(self) -> list[int]:
        """Return the world sizes that divide the global batch size."""
        return _list_divisors(self.train.batch_size)

    def get_micro_batch_size(self, world_size: int) -> int:
        """Return the largest divisor of a process's batch size that is at most `train.micro_batch`."""
        batch_size = self.train.batch_size
        valid_sizes = self.list_world_sizes()
        if world_size not in valid_sizes:
            smaller_sizes = [size for size in valid_sizes if size < world_size]
            larger_sizes = [size for size in valid_sizes if size > world_size]
            nearest_sizes = smaller_sizes[-1:] + larger_sizes[:1]
            raise UserError(
                f"train.batch_size {batch_size} cannot be shared evenly by {world_size} processes. "
                f"Use {' or '.join(map(str, nearest_sizes))}, or a batch size that is a multiple of {world_size}."
            )
        return max(size for size in _list_divisors(batch_size // world_size) if size <= self.train.micro_batch)

    def _count_steps(self, token_count: int) -> int:
        return -(-token_count // self.tokens_per_step)  # Ceiling division, exact for any integer.


def _list_divisors(value: int) -> list[int]:
    return [divisor for divisor in range(1, value + 1) if value % divisor == 0]
