"""RL for a chat model on any prompts: the stage of the recipe `rlhf_chat`."""
