"""The adapters that `pulse_rl.integrations.trl` exports.

`server_mode` is for `GRPOTrainer`, and `asynchronous` for `AsyncGRPOTrainer`. Both ask the server
for its dtype through `served_dtype`, and have `rollouts` check the version behind each reply.
`rollout_func` covers the requests that a user's function sends by itself.
"""

# Both adapters use private parts of TRL, so read its source before adding a release.
RELEASES = ("1.20", "1.21")
