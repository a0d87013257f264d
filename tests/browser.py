"""Finds Chromium for the page's tests. Run as a script, it installs one if there is none."""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

MISSING = (
    "The page's tests need Chromium, and none was found or could be installed. Install chromium or Google Chrome, or "
    "set CHROMIUM to its path. To test the rest alone: pytest --ignore tests/page"
)


def chromium(playwright):
    names = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    places = [os.environ.get("CHROMIUM"), *map(shutil.which, names), playwright.chromium.executable_path]
    return next((place for place in places if place and os.path.exists(place)), None)


def installers():
    if shutil.which("apt-get") and hasattr(os, "geteuid") and os.geteuid() == 0:
        yield [["apt-get", "update", "-qq"], ["apt-get", "install", "-y", "-qq", "--no-install-recommends", "chromium"]]
    yield [[sys.executable, "-m", "playwright", "install", "chromium"]]


if __name__ == "__main__":
    with sync_playwright() as playwright:
        for commands in installers():
            for command in () if chromium(playwright) else commands:
                print("Installing Chromium:", *command, flush=True)
                subprocess.run(
                    command, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"}, stdout=subprocess.DEVNULL
                )
        found = chromium(playwright)
    sys.exit(0 if found else MISSING)
