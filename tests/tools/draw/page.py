"""The graph page, as a reader sees and handles it."""

import json

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder

_WATCH_FOR_ERRORS = """
    const note = (event) => (document.body.dataset.error = event.message ?? event.blockedURI);
    for (const name of ["error", "securitypolicyviolation"]) window.addEventListener(name, note);
"""
_BOUNDS = """
    return [...document.querySelectorAll(arguments[0])].map((element) => {
        const { left, top, right, bottom } = element.getBoundingClientRect();
        return [left, top, right, bottom];
    });
"""
_WIRES = """
    const wires = [...document.querySelectorAll(".wire")];
    return wires.map((wire) => [wire.dataset.value, wire.getAttribute("d")]);
"""
_PASTE = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
_LINES = """
    const texts = (box, kind) => [...box.querySelectorAll(kind)].map((text) => text.textContent);
    const boxes = [...document.querySelectorAll(".box")];
    return boxes.map((box) => [texts(box, ".title")[0], texts(box, ".line")]);
"""
_BROKEN_WORDS = """
    const panel = document.getElementById("panel");
    const walker = document.createTreeWalker(panel, NodeFilter.SHOW_TEXT);
    const [range, broken] = [new Range(), []];
    while (walker.nextNode()) {
        for (const { 0: word, index } of walker.currentNode.data.matchAll(/[a-z0-9]+/gi)) {
            range.setStart(walker.currentNode, index);
            range.setEnd(walker.currentNode, index + word.length);
            if (range.getClientRects().length > 1) broken.push(word);
        }
    }
    return broken;
"""


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, url):
        self.browser.get("about:blank")
        if self.browser.name == "chrome":
            self.browser.get_log("performance")
        self.browser.get(url)
        self.run(_WATCH_FOR_ERRORS)
        return self

    def assert_quiet(self):
        """Nothing failed, and nothing was fetched. Only Chromium hands out its logs."""
        assert self.run("return document.body.dataset.error") is None
        if self.browser.name == "chrome":
            assert self.browser.get_log("browser") == []
            log = self.browser.get_log("performance")
            events = (json.loads(entry["message"])["message"] for entry in log)
            sent = (e["params"] for e in events if e["method"] == "Network.requestWillBeSent")
            urls = [params["request"]["url"] for params in sent]
            assert urls == [self.browser.current_url.partition("#")[0]]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def find(self, selector, text=None):
        position = 0 if text is None else self.texts(selector).index(text)
        return self.run(
            "return document.querySelectorAll(arguments[0])[arguments[1]]", selector, position
        )

    def click(self, selector, text=None):
        """With the mouse, so whatever covers the element gets the click."""
        element = self.find(selector, text)
        self.run("arguments[0].closest('aside') && arguments[0].scrollIntoView()", element)
        actions = ActionChains(self.browser, duration=0).move_to_element(element).click()
        # Clicks in one place would count as a double click.
        actions.move_by_offset(9, 9).perform()

    def click_at(self, x, y):
        builder = ActionBuilder(self.browser, duration=0)
        builder.pointer_action.move_to_location(x, y).click()
        builder.perform()

    def paste(self, query):
        """The results that are listed, without the cost of typing."""
        self.run(_PASTE, self.find("#search"), query)
        return self.texts("#results button")

    def press(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def search(self, query):
        """The results that are listed. A newline goes to the next."""
        box = self.find("#search")
        box.clear()
        box.send_keys(query.replace("\n", Keys.ENTER))
        return self.texts("#results button")

    def touch(self, *strokes):
        """One finger for each stroke, which leads from one point to another."""
        builder = ActionBuilder(self.browser)
        for number, (start, end) in enumerate(strokes):
            finger = builder.add_pointer_input("touch", f"finger {number}")
            finger.create_pointer_move(0, *start, origin="viewport")
            finger.create_pointer_down(button=0)
            finger.create_pointer_move(50, *end, origin="viewport")
            finger.create_pointer_up(0)
        builder.perform()

    def bounds(self, selector):
        return self.run(_BOUNDS, selector)

    def shows_all(self, selector):
        """Whether these elements exist and lie wholly in the part of the window for the drawing."""
        ((left, top, right, bottom),), found = self.bounds("#stage"), self.bounds(selector)
        is_inside = (  # Firefox counts half of the stroke.
            a >= left - 2 and b >= top - 2 and c <= right + 2 and d <= bottom + 2
            for a, b, c, d in found
        )
        return bool(found) and all(is_inside)

    @property
    def scale(self):
        return self.run("return document.getElementById('world').getCTM().a")

    @property
    def view(self):
        return self.run("return document.getElementById('world').getAttribute('transform')")

    @property
    def place(self):
        """What is selected, what is unfolded, and what is on screen."""
        return self.text("#heading"), self.texts(".title"), self.view

    @property
    def facts(self):
        """The panel's labels, each with its first text."""
        cells = self.texts("#details .pair > span")
        return {label.strip(): text for label, text in zip(cells[-2::-2], cells[::-2], strict=True)}

    @property
    def lines(self):
        """The lines of the boxes, by title."""
        return dict(self.run(_LINES))

    @property
    def broken_words(self):
        """The runs of letters and digits in the panel that lie on two lines."""
        return self.run(_BROKEN_WORDS)

    @property
    def wires(self):
        return list(map(tuple, self.run(_WIRES)))
