"""The page in headless Chromium. Playwright keeps an event loop running, so nothing here trains."""

import shutil

import pytest

import pretrain

HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror=window.hacked=1>",
    "<b>%{x}&amp;$x$",
    "{{7*7}}<!--",
    "体育",
    "שלום 12",
    "007",
]
NAME = "<b>%{y}&lt;$x${{1}}体育\"'"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (chromium := next(filter(None, found), None)):
        pytest.skip("there is no chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser, made_up, line, tmp_path_factory):
    """A classifier with hostile text wherever a user's can be, and one that has diverged."""
    folder = tmp_path_factory.mktemp("page")
    rows = [{"text": text, "pair": text, "wanted": text, "said": text} for text in HOSTILE]
    pairs = [[wanted, said, 3] for wanted in HOSTILE for said in HOSTILE]
    samples = {"count": 9, "wrong": 1, "examples": rows, "mistakes": rows, "pairs": pairs}
    lines = [line(step, valid_loss=1 / step) for step in range(1, 101)]
    runs = [
        made_up(folder / NAME, lines, samples, family="classify", labels=HOSTILE),
        made_up(folder / "nan", [line(1), line(2, loss=None)], family="classify", labels=["a"]),
    ]
    address = pretrain.report(runs, folder / "report.html").as_uri()
    tab, complaints = browser.new_page(offline=True), []
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error.message))
    tab.on("request", lambda r: r.url.startswith((address, "data:")) or complaints.append(r.url))
    tab.goto(address)
    tab.wait_for_selector("body.drawn")
    yield tab
    assert not complaints


def texts(tab, selector):
    return [text.strip("\u2068\u2069") for text in tab.locator(selector).all_text_contents()]


def hover(tab, selector, across):
    (area := tab.locator(f"{selector} .nsewdrag").first).scroll_into_view_if_needed()
    box = area.bounding_box()
    tab.mouse.move(box["x"] + across * box["width"], box["y"] + across * box["height"])
    (label := tab.locator(f"{selector} .hoverlayer").first).locator("text").first.wait_for()
    return label.text_content()


def test_every_figure_is_drawn(tab):
    assert tab.locator(".curves:has(path.js-line)").count() == tab.locator(".curves").count() == 5
    assert tab.locator(".matrix .heatmap-label").count() == len(HOSTILE) ** 2


def test_a_users_text_stays_text(tab):
    assert tab.evaluate("window.hacked") is None
    assert texts(tab, ".legend bdi") == [NAME, "nan"]
    assert texts(tab, ".predictions td:nth-child(2) bdi") == 2 * HOSTILE
    assert ", ".join(HOSTILE) in texts(tab, ".settings bdi")
    shortened = [text if len(text) <= 18 else f"{text[:9]}…{text[-8:]}" for text in HOSTILE]
    assert texts(tab, ".matrix .xtick") == shortened == texts(tab, ".matrix .ytick")
    assert NAME in hover(tab, ".curves", 0.5)
    assert hover(tab, ".matrix", 2.5 / len(HOSTILE)).count(HOSTILE[2]) == 2


def test_the_controls_change_every_chart(tab):
    tab.click("[data-run='1']")
    tab.click("[data-axis=tokens]")
    ends = tab.locator(".curves .plot").evaluate_all(
        "plots => plots.map(plot => [...new Set(plot.data.map(trace => trace.x.at(-1)))])"
    )
    assert ends == [[12800]] * 5


def test_nothing_is_wider_than_a_phone(tab):
    tab.set_viewport_size({"width": 360, "height": 700})
    for _ in range(50):  # The plots follow a moment later.
        if (width := tab.evaluate("document.documentElement.scrollWidth")) == 360:
            break
        tab.wait_for_timeout(100)
    assert width == 360
