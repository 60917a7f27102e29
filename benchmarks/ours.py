"""Our side: `stapo_edu.train`, as a user would call it."""

from typing import Any

from works import SMOLLM2, Timing, Work, reward_for, rows_for

import stapo_edu


def run(work: Work, seed: int, folder: str, *, device: str, precision: str, **more: Any) -> Timing:
    options: dict[str, Any] = dict(seed=seed, device=device, out=folder)
    if work.algorithm == "ppo":
        done = stapo_edu.train("ppo", task="cartpole", seed=seed, out=folder)
        return Timing(
            done.curve("seconds"), done.summary["env_steps"] if done.summary["solved"] else None
        )

    options |= dict(steps=work.steps, model=work.model, precision=precision, **work.settings) | more
    if work.model == SMOLLM2:
        # Scoring is not timed, so keep it short.
        rows = rows_for(work)
        options |= dict(data=rows, held_out=[rows[0] | {"prompt": "Hello."}])
        options |= dict(reward=reward_for(work)) if work.algorithm == "grpo" else {}
    elif work.per_step:
        data = None if work.algorithm == "grpo" else rows_for(work)
        options |= dict(task="multiply", data=data, eval_problems=1)
    else:
        options |= dict(task="multiply")
    done = stapo_edu.train(work.algorithm, **options)
    return Timing(done.curve("seconds"), None if work.per_step else done.after)
