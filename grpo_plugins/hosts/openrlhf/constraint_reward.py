"""The constraint reward, as a file for --reward.remote_url."""

from grpo_plugins.hosts.openrlhf.scoring import reward_function

reward_func = reward_function("constraints")
