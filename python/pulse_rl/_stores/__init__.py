"""Stores that are written in Python, and how the extension reaches them.

Every API takes a stream as a path or a URL, and hands that text to the extension's `open_store`.
A Store (`store.py`) is therefore path-like. For a scheme that it does not have itself, the
extension asks `opening.py` for the store behind the text, and then makes each request through
`calls.py`.
"""
