"""`pulse-rl report`: streams, logs, analyses and plans, plotted on one HTML page.

`inputs` and `stream_history` read them. `streams`, `training`, `runs`, `weights` and `plans` each
turn one kind into a section of plain `blocks`, and `page` renders those, with `drawing` for the
plots.
"""
