"""Adds what is newly public to the listings. It never takes a line out."""

from . import PARTS, found, listing, promised

for part in PARTS:
    listing(part).write_text("".join(f"{line}\n" for line in sorted(promised(part) | found(part))))
