"""Make the README's picture: python docs/picture.py DATABASE [PICTURE]

DATABASE is a SQLite file or a URL. This needs Chromium, and Pillow from the `dev` extra.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

WIDTH, WINDOW_HEIGHT = 1280, 2400
MOST_HEIGHT, MARGIN = 1360, 20
MOST_BYTES = 150_000


def screenshot(database: str, folder: Path) -> Image.Image:
    chromium = shutil.which("chromium") or sys.exit("install Chromium: .ci/install-monitoring does")
    url = database if "://" in database else f"sqlite:///{database}"
    page, shot = folder / "report.html", folder / "shot.png"
    report = [sys.executable, "-m", "gemmtune", "report", str(page), "--db", url]
    if code := subprocess.run(report, stdout=subprocess.DEVNULL).returncode:
        sys.exit(code)
    flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--hide-scrollbars"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ^NOTFOUND", "--disable-lcd-text"]
    flags += [f"--user-data-dir={folder}/profile", f"--window-size={WIDTH},{WINDOW_HEIGHT}"]
    command = [chromium, *flags, f"--screenshot={shot}", page.as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=240)
    return Image.open(shot).convert("RGB")


def cropped(page: Image.Image) -> Image.Image:
    """Down to the end of the last card that fits."""
    paper = page.getpixel((0, 0))
    # In this column, only a card is not the page's own colour.
    inside = [page.getpixel((WIDTH - 40, y)) != paper for y in range(MOST_HEIGHT + MARGIN)]
    ends = (y for y in range(MOST_HEIGHT) if inside[y] and not any(inside[y + 1 : y + MARGIN]))
    return page.crop((0, 0, WIDTH, max(ends) + MARGIN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database")
    parser.add_argument("picture", nargs="?", default=Path(__file__).with_name("report.png"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        picture, draft = (
            cropped(screenshot(arguments.database, Path(name))),
            Path(name, "draft.png"),
        )
        for colours in (256, 128, 64):
            picture.quantize(colours, Image.Quantize.MAXCOVERAGE, kmeans=1000).save(
                draft, optimize=True
            )
            if (size := draft.stat().st_size) < MOST_BYTES:
                shutil.copyfile(draft, arguments.picture)
                print(f"{arguments.picture}: {size:,} bytes")
                return
    sys.exit(f"the picture takes {size:,} bytes even in {colours} colours")


if __name__ == "__main__":
    main()
