"""A trainer, workers and validators that meet only in a bucket. docs/roles.md has the protocol."""
