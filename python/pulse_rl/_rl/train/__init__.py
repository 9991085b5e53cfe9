"""`pulse-rl train`: GRPO in one process, or in several that LoCo keeps together."""
