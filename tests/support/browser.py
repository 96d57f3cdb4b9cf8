"""Chromium, behind the `browser` and `page` fixtures."""

import re
import shutil
from contextlib import contextmanager

# Markup, a currency sign, a wide character and right-to-left text: all must display literally.
MARKUP_NAME = '<img src=x onerror="alert(1)">$猫 שלום'
CHROMIUM_EXECUTABLE = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
VIEWPORTS = {"desktop": {"width": 1200, "height": 800}, "phone": {"width": 375, "height": 700}}
_LOCAL_URL = re.compile(r"file:|data:|blob:|http://127\.0\.0\.1:")


@contextmanager
def open_checked_page(browser, device, screenshot_directory):
    """Yield a page, then assert no script error, dialog, external request or overflow."""
    context = browser.new_context(viewport=VIEWPORTS[device], has_touch=device == "phone")
    page = context.new_page()
    violations = []

    def record_dialog(dialog):
        violations.append(dialog.message)
        dialog.dismiss()

    def record_external_request(request):
        if not _LOCAL_URL.match(request.url):
            violations.append(request.url)

    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", record_dialog)
    page.on("request", record_external_request)
    try:
        yield page
        page.screenshot(path=screenshot_directory / f"{device}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert violations == []
    finally:
        context.close()
