"""Reads exported metrics with Prometheus's own parser."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


def scrape(url):
    with build_opener(ProxyHandler({})).open(url) as reply:
        assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
        return reply.read().decode()


def samples_in(text, **labels):
    """The value of each sample that has these labels, by its name."""
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families)
    values = {}
    for family in families:
        assert family.type in ("gauge", "counter", "summary") and family.documentation
        for sample in family.samples:
            assert f"\n{sample.name}{{" in text  # The parser adds a counter's missing _total.
            if labels.items() <= sample.labels.items():
                assert sample.name not in values
                values[sample.name] = sample.value
    return values
