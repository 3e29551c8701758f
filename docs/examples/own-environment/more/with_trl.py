"""Trains with TRL's `GRPOTrainer` on the tasks of `run.toml`. It needs the extra `trl`."""

import trl

import sandloop

config = sandloop.load_config("run.toml")
with sandloop.RolloutService(config) as service:
    rollouts = sandloop.TrlRollouts(service)
    trainer = trl.GRPOTrainer(
        model=config.model.name,
        args=trl.GRPOConfig("trl-run", num_generations=4, per_device_train_batch_size=8),
        train_dataset=rollouts.dataset,
        rollout_func=rollouts.rollout_func,
        reward_funcs=rollouts.reward,
    )
    trainer.train()
