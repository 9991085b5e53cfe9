"""`pulse-rl relay`: carries a trainer's folders of checkpoints, one for each step, over a stream.

`sending` publishes them, `receiving` makes them again at another site, and `folders` finds them.
`prime_rl` checks that framework's release, and `wandb_log` sends the metrics to W&B.
"""
