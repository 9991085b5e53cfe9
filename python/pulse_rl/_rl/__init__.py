"""GRPO training and the decentralised loop, behind the `pulse-rl` commands."""
