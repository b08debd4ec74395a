"""Reads a plot as a person does: values are placed by the ticks' own words."""

import math
import re
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy


def of_class(root, name):
    return root.findall(f".//*[@class='{name}']")


def between_ticks(value, values, places):
    assert values[0] <= value <= values[-1], "The axis does not hold the value."
    return numpy.interp(value, values, places)


@dataclass
class Marker:
    x: float
    y: float
    tail_x: float
    is_hollow: bool
    title: str


class Panel:
    def __init__(self, group):
        self._ticks = of_class(group, "x-tick")
        self.markers = []
        for run, tail in zip(of_class(group, "run"), of_class(group, "tail"), strict=True):
            x, y = map(float, re.match(r"M([\d.]+) ([\d.]+)", run.get("d")).groups())
            tail_x = float(re.search(r"H([\d.]+)", tail.get("d"))[1])
            self.markers.append(Marker(x, y, tail_x, run.get("fill") == "#fff", run[0].text))
        self.lines = [
            [tuple(map(float, pair.split(","))) for pair in line.get("points").split()]
            for line in group.findall("{*}polyline")
        ]

    def x_of(self, milliseconds):
        words = [tick.text.split() for tick in self._ticks]
        values = [math.log(float(number) * {"ms": 1, "s": 1000}[unit]) for number, unit in words]
        return between_ticks(math.log(milliseconds), values, [float(tick.get("x")) for tick in self._ticks])


class Figure:
    def __init__(self, path):
        self.source = path.read_text()
        root = ElementTree.fromstring(self.source)
        self._ticks = of_class(root, "y-tick")
        self.labels = [text.text for text in of_class(root, "legend")]
        self.panels = [Panel(group) for group in of_class(root, "panel")]

    def y_of(self, throughput):
        places = [float(tick.get("y")) for tick in self._ticks]
        return between_ticks(throughput, [float(tick.text) for tick in self._ticks], places)
