"""RLHF for summarisation, as in section 4.2 of NLEBench+NorGLM.

    accelerate launch --quiet recipes/rlhf_summ.py [model=... data=... reward.encoder=... out=...]

The settings are in rlhf_summ.yaml. Copy this file to change the steps, for example to rank by another score.
"""

from norglm.cli import run_chain


def chain(run):
    from norglm.rlhf import steps  # Imported here, so that a recipe error is reported before torch is loaded.

    finetuned_model = steps.finetune(run)

    preferences = run.recipe.reward.preferences
    if not preferences:
        candidates = run.recipe.candidates.data or steps.sample(run, finetuned_model)
        preferences = steps.rank(run, candidates, score=run.encoder.similarities)

    reward_model = steps.train_reward(run, finetuned_model, preferences)
    policy = steps.optimise(run, finetuned_model, reward_model)
    return steps.compare(run, finetuned_model, reward_model, policy)


if __name__ == "__main__":
    run_chain(chain)
