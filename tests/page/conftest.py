import itertools

import pytest
from pages import WIDE

from gradtap._output.page import document


@pytest.fixture(scope="package")
def tab():
    sync_api = pytest.importorskip("playwright.sync_api")
    from browser import MISSING, chromium

    with sync_api.sync_playwright() as playwright:
        path = chromium(playwright) or pytest.fail(MISSING)
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=path, args=quiet).new_page(viewport=WIDE)
        page.set_default_timeout(10_000)
        trouble = []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda item: trouble.append(getattr(item, "stack", None) or str(item)))
        page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
        yield page, trouble


@pytest.fixture
def show(tab, tmp_path):
    """Opens a result's page, or a file. It fails the test on any console message, error, dialog or request."""
    (page, trouble), numbers = tab, itertools.count()
    trouble.clear()

    def show(result, size=WIDE, *, source=True):
        path = result
        if hasattr(result, "_page"):
            path = tmp_path / f"page{next(numbers)}.html"
            document.save(path, result._page(), source=source)
        if page.viewport_size != size:
            page.goto("about:blank")
            page.set_viewport_size(size)
        page.goto(path.as_uri())
        return page

    yield show
    assert trouble == [], trouble
