"""Runs a follower beside a test."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def running(follower):
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(follower.run)
        try:
            yield follower
        finally:
            follower.close()
            ended.result()
