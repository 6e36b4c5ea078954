"""The straight lines of drawn edges, and where those of two values lie on each other."""

import re
from collections import defaultdict
from xml.etree import ElementTree

#: Lines nearer than this look like one.
_NEAREST = 2


def wires_in(svg):
    elements = (e for e in ElementTree.fromstring(svg) if e.get("class") == "wire")
    return [(element.get("data-value"), element.get("d")) for element in elements]


def lines_of(path):
    """Each as its direction, its place across that direction, and its two ends along it."""
    x = y = 0
    for letter, text in re.findall(r"([A-Za-z])([^A-Za-z]*)", path):
        numbers = list(map(float, text.split()))
        if letter == "M":
            x, y = numbers
        elif letter == "V":
            assert numbers[0] >= y, f"{path} runs upwards"
            yield "down", x, y, (y := numbers[0])
        elif letter == "H":
            yield "across", y, *sorted((x, x := numbers[0]))
        else:
            assert letter in "mlq", path
            x, y = x + numbers[-2], y + numbers[-1]


def shared_lines(wires):
    """The pairs of values that overlap along a line, or meet end to end on one."""
    lines = defaultdict(set)
    for value, path in wires:
        for direction, place, low, high in lines_of(path):
            for near in range(_NEAREST):
                lines[direction, round(place) + near].add((low, high, value))
    shared = set()
    for spans in lines.values():
        reach, owner = float("-inf"), None
        for low, high, value in sorted(spans):
            if low <= reach and value != owner:
                shared.add((owner, value))
            reach, owner = max((reach, owner or ""), (high, value))
    return shared
