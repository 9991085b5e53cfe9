"""A trainer, workers and validators that meet only in a bucket. docs/nodes.md has the protocol."""
