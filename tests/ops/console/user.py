"""Works the console as a person does: with a mouse, a keyboard alone, or a phone."""

import re
import time

import numpy as np

from tests.graph.models import Net
from tests.ops.browser import PAGE_PATIENCE, expect
from tests.server.samples import IMAGE
from tests.support.server import wait_until

DEVICES = {
    "mouse": {},
    "keyboard": {},
    "phone": {"viewport": {"width": 360, "height": 720}, "has_touch": True, "is_mobile": True},
}
HOSTILE = """<img src=x onerror="window.hit=1"></bdi><script>hit=1</script>&amp;\u202e$&'`x`\\"""
_MOST_TABS = 200
_DOUBLE_TAP_SECONDS = 0.4  # Two taps within this time would count as one.
_IS_ON_TOP = """(element) => {
    const [{left, top}] = element.getClientRects();
    return element.contains(document.elementFromPoint(left + 5, top + 8));
}"""
# Nothing scrolls sideways, and no cell's content is cut off.
_OVERFLOWING = """() => [...document.querySelectorAll("html, dialog, .card, td, .summary, .row")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1
        || each.getBoundingClientRect().right > document.documentElement.clientWidth)
    .map((each) => each.outerHTML.slice(0, 100))"""


class User:
    def __init__(self, page, device):
        self.page, self.device, self._tapped_at = page, device, 0

    @property
    def dialog(self):
        return self.page.locator("dialog[open]").last

    @property
    def notices(self):
        return self.page.locator("#notices")

    def row(self, table, name):
        named = self.page.get_by_text(name, exact=True)
        return self.page.locator(f"#{table} tbody tr").filter(has=named)

    def cell(self, table, name, column):
        return self.row(table, name).locator(f'td[data-label="{column}"]')

    def press(self, name, within=None):
        scope = within or (self.dialog if self.dialog.count() else self.page)
        self.activate(scope.get_by_role("button", name=name, exact=True))

    def activate(self, element):
        if self.device == "keyboard":
            self.tab_to(element)
            self.page.keyboard.press("Enter")
        elif self.device == "phone":
            time.sleep(max(0, self._tapped_at + _DOUBLE_TAP_SECONDS - time.monotonic()))
            element.tap()
            self._tapped_at = time.monotonic()
        else:
            element.click()

    def open(self, name, within=None):
        """Press a button, and wait for its dialog."""
        before = self.page.locator("dialog[open]").count()
        self.press(name, within)
        expect(self.page.locator("dialog[open]")).to_have_count(before + 1)
        self.assert_fits()

    def confirm(self, name, *words):
        """Press a dialog's button, and wait for the notice that follows."""
        self.press(name)
        expect(self.page.locator("dialog")).to_have_count(0)
        for word in words:
            expect(self.notices).to_contain_text(word)
        self.dismiss_notices()

    def dismiss_notices(self):
        while (buttons := self.notices.get_by_role("button", name="Dismiss")).count():
            self.activate(buttons.first)

    def give_token(self, token):
        """Answer the dialog that asks for one, after which the page loads again."""
        self.type("Token", token)
        with self.page.expect_navigation():
            self.press("Save")

    def go_to(self, view):
        self.activate(self.page.get_by_role("link", name=view, exact=True))

    def run(self, *words):
        """Press Run, and wait for what the dialog shows."""
        self.press("Run")
        expect(self.dialog.locator("output")).not_to_be_empty()
        for word in words:
            expect(self.dialog.locator("output")).to_contain_text(word)
        self.assert_fits()

    def save(self, name, folder):
        """Press a button that saves a file, and return that file's path."""
        with self.page.expect_download() as download:
            self.press(name)
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path

    def written_calls(self):
        """Open the snippets under an answer, and return their code."""
        codes = []
        for details in self.dialog.locator("output details").all():
            self.activate(details.locator("summary"))
            codes.append(details.locator("pre").text_content())
        return codes

    def close(self):
        before = self.page.locator("dialog").count()
        if self.device == "keyboard":
            self.page.keyboard.press("Escape")
        else:
            self.activate(self.dialog.locator(".buttons button").first)
        expect(self.page.locator("dialog")).to_have_count(before - 1)

    def field(self, label):
        scope = self.dialog if self.dialog.count() else self.page
        start = re.compile(rf"^\s*{re.escape(label)}")
        return (
            scope.locator("label:visible", has_text=start).locator("input, select, textarea").first
        )

    def type(self, label, text):
        field = self.field(label) if isinstance(label, str) else label
        if self.device == "keyboard":
            self.tab_to(field)
            self.page.keyboard.press("Control+a")
            self.page.keyboard.press("Delete")
            self.page.keyboard.type(text)
        else:
            field.fill(text)

    def choose(self, label, value):
        """An option of a list, or with a `value` of True a check box."""
        field = self.field(label)
        if self.device != "keyboard":
            return field.check() if value is True else field.select_option(value)
        self.tab_to(field)
        if value is True:
            return self.page.keyboard.press("Space")
        expect(field.locator(f'option[value="{value}"]')).to_have_count(1)
        self.page.keyboard.press("Home")
        for _ in range(10):
            if field.input_value() == value:
                return None
            self.page.keyboard.press("ArrowDown")
        raise AssertionError(f"the keyboard cannot choose {value}")

    def attach(self, label, files):
        """Choose a folder, or files by their names. The keyboard only has to reach the chooser."""
        if self.device == "keyboard":
            self.tab_to(self.field(label))
        if isinstance(files, dict):
            files = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        self.field(label).set_input_files(files)

    def tab_to(self, element):
        expect(element).to_be_visible()
        for _ in range(_MOST_TABS):
            if element.evaluate("(element) => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the keyboard cannot reach {element}")

    def assert_fits(self):
        assert not (found := self.page.evaluate(_OVERFLOWING)), found


def assert_in_view(locator):
    """It is on the screen, and nothing lies over its start."""
    expect(locator).to_be_in_viewport()
    wait_until(lambda: locator.evaluate(_IS_ON_TOP), "it to be uncovered", PAGE_PATIENCE)


def assert_markup_stays_text(user):
    assert user.page.locator(":is(dialog, main, #notices) :is(img, script)").count() == 0
    assert user.page.evaluate("window.hit") is None


def start_upload(user, file, content):
    user.open("Upload a model")
    user.attach("Or files", {file: content})


def factors(server):
    """What each version of the `scaler` named "net" multiplies by."""
    versions = server.client.model("net")["versions"]
    return [server.client.infer("net", IMAGE, version=v)["scaled"].flat[1] for v in versions]


def variant(backbone, head, input_name="x"):
    """A model of two layers, whose weights the two seeds choose."""
    net = Net()
    x = net.input(np.zeros((1, 64, 4, 4), np.float32), input_name, ["n", 64, 4, 4])
    for seed, shape in ((backbone, (64, 64, 3, 3)), (head, (16, 64, 1, 1))):
        x = net.Relu(net.Conv(x, np.random.default_rng(seed).random(shape, np.float32)))
    return net.file(x)


def shown_bytes(value):
    power = max(value.bit_length() - 1, 0) // 10
    return f"{float(f'{value / 1024**power:.3g}'):,g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
