"""Reads a report's page back, and makes logs for it."""

import json
import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self._builder = TreeBuilder()
        self.feed(source)
        self.root = self._builder.close()
        self.text = "".join(self.root.itertext())
        self.figures = {f.findtext("figcaption/h3"): f for f in self.root.iter("figure")}
        self.facts = {d.findtext("dt"): d.findtext("dd") for d in self.root.findall(".//dl/div")}

    def handle_starttag(self, tag, attributes):
        if tag != "wbr":
            self._builder.start(tag, dict(attributes))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def summary(self):
        """The first table that compares inputs."""
        rows = self.root.find(".//section/div/table")
        return {row[0].text or "": [cell.text for cell in row[1:]] for row in rows}

    def legend(self, title):
        return ["".join(item.itertext()) for item in self.figures[title].iter("li")]

    def bars(self, title):
        rows = self.figures[title].findall("div/div")
        return {r.findtext("span"): ["".join(p.itertext()) for p in r.iter("p")] for r in rows}

    def curves(self, title):
        """The points of each bold line, read off the drawing by its grid and the ticks' labels."""
        drawing = self.figures[title].find("svg")
        ticks = [[], []]
        for group in drawing.iter("g"):
            line, label = group.find("g/path"), group.findtext("g/text")
            if len(group) <= 3 and line is not None and label and "#e6e9ed" in line.get("style"):
                start, end = _corners(line)
                axis = int(start[1] == end[1])
                value = float(re.sub("[,%]", "", label)) / (100 if "%" in label else 1)
                ticks[axis].append((start[axis], value))

        def value(place, axis):
            (first, low), *_, (last, high) = ticks[axis]
            return low + (place - first) * (high - low) / (last - first)

        bold = (p for p in drawing.iter("path") if "stroke-width: 1.6" in p.get("style", ""))
        return [[(value(x, 0), value(y, 1)) for x, y in _corners(path)] for path in bold]


def _corners(path):
    numbers = [float(number) for number in re.findall(r"-?[\d.]+", path.get("d"))]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def log_text(steps, model="tiny", **settings):
    header = {"kind": "train", "format": 1, "model": model, "settings": {"seed": 0, **settings}}
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in [header, *steps])


def rewards(*values):
    return [{"step": step, "reward": value} for step, value in enumerate(values, 1)]
