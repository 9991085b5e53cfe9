"""`pulse_rl.LoCo`: replicas of a trainer that average their progress every few steps.

`loco` has the public class, which hooks the optimizer. `rounds` is what both transports share: this
rank's `parameters`, its `buffers` and its saved `state`. `group_rounds` exchanges with `peers` in a
process group, and `agreement` compares what they report. `store_rounds` drives src/sites for the
ranks of one site, among which `owners` divides the parameters. The arithmetic is in src/loco.
Importing `loco` or `settings` does not import PyTorch.
"""
