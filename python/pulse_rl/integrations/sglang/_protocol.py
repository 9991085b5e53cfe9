"""What the plugin and a follower must agree on."""

ACTION = "pulse"
# The method that asks again for the statuses of later pipeline stages.
COLLECT = "collect"
# The plugin uses SGLang's internals, which change with each release.
RELEASES = ("1.0.1",)
