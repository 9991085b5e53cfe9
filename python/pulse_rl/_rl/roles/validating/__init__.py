"""The validator role, whose main loop is in `validator`.

An upload goes from the `downloader` to the `checker`, and its verdict to the `verdict_store`.
Validators share the uploads, and `stand_in` decides when one does another's work.
"""
