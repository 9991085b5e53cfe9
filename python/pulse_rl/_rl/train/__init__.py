"""`pulse-rl train`: GRPO in one process, or in several `replicas` or sites under LoCo.

`command` reads the flags and opens the `run_folder`. `loop` takes the steps, and hands each to
`streaming`, which publishes it, and to the `reporter`, which adds it to the `log`.
"""
