"""The stages of the pipeline."""

from enum import StrEnum


class Stage(StrEnum):
    """A stage, or a step of an RLHF run. The values are stored in `recipe.yaml` and `run.json`."""

    PREPARE = "prepare"
    PRETRAIN = "pretrain"
    FINETUNE = "finetune"
    DPO = "dpo"
    RLHF = "rlhf"
    RLHF_CHAT = "rlhf chat"
    EVALUATE = "evaluate"
    EVALUATE_HARMS = "evaluate harms"
    EVALUATE_NOREVAL = "evaluate noreval"
    TRANSLATE = "translate"
    # The SFT step of an RLHF run is stored as `FINETUNE`.
    RLHF_CANDIDATES = "rlhf candidates"
    RLHF_PREFERENCES = "rlhf preferences"
    RLHF_REWARD = "rlhf reward"
    RLHF_RL = "rlhf rl"
    RLHF_COMPARISON = "rlhf comparison"

    @property
    def subcommand(self) -> str:
        """The `norglm` subcommand that runs this stage."""
        return self.value.split()[0]

    @property
    def is_rlhf_step(self) -> bool:
        return self in RLHF_STEPS


RLHF_STAGES = (Stage.RLHF, Stage.RLHF_CHAT)
"""The stages whose run has a subdirectory for each step."""
RLHF_STEPS = tuple(stage for stage in Stage if stage.subcommand == "rlhf" and stage not in RLHF_STAGES)


INSPECTABLE_STAGES = (Stage.PRETRAIN, Stage.FINETUNE, Stage.DPO)
"""The stages whose batches `norglm inspect` shows."""
