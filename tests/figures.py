"""Reads the numbers back from report.html, through each chart's own ticks."""

import re
from xml.etree import ElementTree

import numpy as np

BLUE, RED, INK, ORANGE = "#4477aa", "#d62728", "#1f2933", "#e08214"


class Figure:
    """The chart with a given title."""

    def __init__(self, page, title):
        pattern = rf'<svg[^>]*aria-label="{re.escape(title)}[^"]*">.*?</svg>'
        self.svg = ElementTree.fromstring(re.search(pattern, page, re.S)[0])

    def _scale(self, anchor, attribute, offset):
        """From a place on the page to a value on that axis."""
        ticks = [each for each in self.svg.iter("text") if each.get("text-anchor") == anchor]
        places = [float(each.get(attribute)) - offset for each in ticks]
        values = [float(each.text.replace(",", "")) for each in ticks]
        return np.poly1d(np.polyfit(places, values, 1))

    def _values(self, places):
        x = self._scale("middle", "x", 0)
        y = self._scale("end", "y", 4)
        return np.column_stack([x(places[:, 0]), y(places[:, 1])])

    def _layers(self, style, colour):
        for path in self.svg.iter("path"):
            if path.get("class") == style and path.get("color") == colour:
                yield path.get("d")

    def points(self, style, colour):
        """One array (n_points, 2) for each layer of dots, or each line."""
        found = (re.findall(r"[ML]([\d.]+) ([\d.]+)", d) for d in self._layers(style, colour))
        return [self._values(np.array(pairs, float)) for pairs in found]

    def boxes(self, colour):
        """(n_boxes, 4): left, bottom, right and top."""
        paths = "".join(self._layers("fill", colour))
        found = re.findall(r"M([\d.]+) ([\d.]+)H([\d.]+)V([\d.]+)", paths)
        corners = np.array(found, float).reshape(-1, 4)
        return np.hstack([self._values(corners[:, :2]), self._values(corners[:, 2:])])

    def cells(self):
        """A heatmap's cells by (row, column): the text and the colour of each."""
        cells = {}
        for path in self.svg.iter("path"):
            if path.find("title") is not None:
                left, top, side = map(float, re.findall(r"[\d.]+", path.get("d"))[:3])
                place = (round(top / side), round(left / side))
                cells[place] = (path.find("title").text, path.get("fill"))
        return cells
