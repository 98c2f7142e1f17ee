"""Takes the README's picture of the built gallery. ``make picture`` runs it."""

import io

from browsing import find_chromium
from PIL import Image
from playwright.sync_api import sync_playwright
from support import HTML, ROOT

PICTURE = ROOT / "source/_static/gallery.png"
WINDOW = {"width": 1440, "height": 1000}

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        page = browser.new_page(viewport=WINDOW, color_scheme="light")
        page.goto((HTML / "recipes/index.html").as_uri(), wait_until="networkidle")
        page.evaluate("document.querySelector('#training').scrollIntoView()")
        page.wait_for_timeout(1500)  # the theme scrolls smoothly
        shot = Image.open(io.BytesIO(page.screenshot()))
    shot.convert("RGB").quantize(256).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE.relative_to(ROOT)}, {PICTURE.stat().st_size // 1000} kB")
