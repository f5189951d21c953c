"""The `comparison` step of chat RL: score the initial and the final model's replies to the held-out prompts."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from norglm.errors import UserError
from norglm.metrics.intervals import Metric, MetricChange, compute_paired_changes
from norglm.metrics.text import tokenize_words
from norglm.rlhf.chat.context import ChatContext
from norglm.rlhf.chat.dataset import ChatPrompt, hash_prompts
from norglm.rlhf.chat.environment import ChatEnvironment
from norglm.rlhf.comparison import build_outcome_fields, format_verdict, run_comparison, write_comparison_text
from norglm.rlhf.policy import Policy
from norglm.rlhf.report import CHAT_SAMPLE_FORMAT, format_chat_summary
from norglm.rlhf.result import ChatRlhfResult, RewardMetrics
from norglm.rlhf.splitting import MIN_HELD_OUT_COUNT

_MIN_LANGUAGE_SCORE = 0.5  # Above it, a reply counts as being in the requested language.
_REWARD_CAVEAT = "RL optimised this reward, so read the replies to see that it measures what you intend."


def compare_policy(
    context: ChatContext, policy: Policy, reward_fingerprints: Mapping[str, str], reward_metrics: RewardMetrics | None
) -> ChatRlhfResult:
    """Compare `policy` with the recipe's model, and return the result of the complete run."""
    held_out = context.splits.held_out
    # Both models share the reward models, which a finished step does not load.
    get_environment = functools.cache(functools.partial(ChatEnvironment, context))
    comparison = run_comparison(
        context,
        context.base_model.source.location,
        policy,
        {**reward_fingerprints, "prompts": hash_prompts(held_out)},
        unit="prompt",
        predict_batch=lambda model, prompts: _score_replies(context, get_environment(), model, prompts),
        compute_changes=_compute_changes,
    )
    reward_change = comparison.changes["reward"]
    overlap = comparison.overlap
    # At step 0 both models have the same replies, which count once.
    records = comparison.before_records + (comparison.after_records if policy.result.best_step else [])
    unscored_count = sum(record["reward"] is None for record in records)
    unscored_counts = {"rl": policy.result.unscored, "comparison": unscored_count}
    caveats = [_REWARD_CAVEAT, *overlap.format_warnings("held-out prompts")]
    if any(unscored_counts.values()):
        caveats.append(
            f"{policy.result.unscored:,} replies in RL and {unscored_count:,} held-out replies got no reward, and are "
            "excluded from the loss and the means."
        )
    result = ChatRlhfResult(
        **build_outcome_fields(context, policy, comparison),
        reward_before=reward_change.before,
        reward_after=reward_change.after,
        verdict=format_verdict(
            reward_change, policy.result.best_step, len(held_out), overlap.count, "the reward", "prompts"
        ),
        caveats=caveats,
        unscored=unscored_counts,
        reward_model=reward_metrics,
        prompts=context.dataset.split_sizes,
    )
    write_comparison_text(context, comparison, format_chat_summary(result), CHAT_SAMPLE_FORMAT)
    return result


def _score_replies(
    context: ChatContext, environment: ChatEnvironment, model: Any, prompts: Sequence[ChatPrompt]
) -> list[dict[str, Any]]:
    samples = environment.sample_evaluation_replies(model, prompts)
    rewards = environment.compute_rewards(prompts, samples, context.memory_plan.max_micro_batch_size)
    return [
        {
            "prompt": prompt.last_user_turn,
            "prediction": environment.decode_reply(token_ids),
            "is_finished": context.ends_with_eos(token_ids),
            "reward": reward.value,
            **reward.metrics,
            **({"failure": reward.failure} if reward.failure else {}),
        }
        for prompt, (token_ids,), (reward,) in zip(prompts, samples, rewards, strict=True)
    ]


def _compute_changes(before_records: list[Any], after_records: list[Any]) -> dict[str, MetricChange]:
    """Compare each score on the prompts for which both replies have it."""
    before_scores = list(map(_extract_scores, before_records))
    after_scores = list(map(_extract_scores, after_records))
    changes: dict[str, MetricChange] = {}
    for name in before_scores[0]:
        all_pairs = [(before[name], after[name]) for before, after in zip(before_scores, after_scores, strict=True)]
        pairs = [pair for pair in all_pairs if None not in pair]
        if len(pairs) >= MIN_HELD_OUT_COUNT:
            before_metric, after_metric = map(Metric.from_values, zip(*pairs, strict=True))
            changes |= compute_paired_changes({name: before_metric}, {name: after_metric}, range(len(pairs)))
        elif name == "reward":
            failure = next((record["failure"] for record in before_records + after_records if "failure" in record), "")
            raise UserError(
                f"Only {len(pairs)} of {len(all_pairs):,} held-out prompts have a reward both before and after RL, "
                f"and a comparison needs {MIN_HELD_OUT_COUNT}. {failure}"
            )
    return changes


def _extract_scores(record: dict[str, Any]) -> dict[str, float | None]:
    scores = {name: value for name, value in record.items() if name.startswith("reward")}
    if "reward_language" in record:
        language_score = record["reward_language"]
        scores["in_language"] = None if language_score is None else 100 * (language_score > _MIN_LANGUAGE_SCORE)
    return scores | {"finished": 100 * record["is_finished"], "words": len(tokenize_words(record["prediction"]))}
