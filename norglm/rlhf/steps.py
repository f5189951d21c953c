"""The steps that a chain calls. Each has a subdirectory in the run directory, and resumes from its contents."""

from norglm.rlhf.comparison import compare
from norglm.rlhf.policy import optimise
from norglm.rlhf.preferences import rank, sample
from norglm.rlhf.reward import train_reward
from norglm.rlhf.sft import finetune

__all__ = ["compare", "finetune", "optimise", "rank", "sample", "train_reward"]
