"""The trainer role, whose main loop is in `trainer`.

It drives the `trained_model`, of which each of the `ranks` holds a `rank_model`.
In the background, `window_opener` publishes weights when the `schedule` says so, and
`buffer_filler` downloads accepted rollouts into the replay `buffer`. It admits what the validators
reach `agreement` on, from workers whose `standings` are good.
"""
