"""The daemon's page and `gemmtune report`, in Chromium."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import markupsafe
import pytest
from PIL import Image
from selenium import webdriver

from gemmtune.cli import main
from gemmtune.core.problem import Load, Problem, Site, Task
from gemmtune.core.results import Candidate
from gemmtune.core.target import Target
from gemmtune.core.wire import Observation, ObservationRequest, Sample
from gemmtune.daemon.fleet.device_workers import WorkerState
from gemmtune.daemon.http.auth import Access
from gemmtune.daemon.page.render import render, render_api
from gemmtune.db import validations
from gemmtune.kernels.moe.activations import named_activation
from support import stored
from support.programs import program
from support.stored import GPU, SKEWED

pytestmark = pytest.mark.xdist_group("chromium")

MARKUP = """"'></title></svg><b id=x>{{ 7 * 7 }}</b><script>document.title = 1</script>&amp;"""
PICTURE = Path(__file__).parents[3] / "docs" / "picture.py"


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = "headless", "no-sandbox", "disable-dev-shm-usage", "remote-debugging-pipe"
    # Before any request, even to loopback, Chromium aims a socket at a public address to see if it
    # has IPv6. So it may resolve nothing, and the daemon's page reaches it as a file.
    offline = "no-proxy-server", "host-resolver-rules=MAP * ^NOTFOUND"
    for flag in (*flags, *offline):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given the driver's path, Selenium downloads and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def visit(chromium):
    """Opens a page, which must load nothing else and log nothing. Returns a reader of its text."""

    def open_page(url, width=1280, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        chromium.get("about:blank")
        chromium.get_log("performance")
        chromium.get(url)
        events = [json.loads(it["message"])["message"] for it in chromium.get_log("performance")]
        sent = [it["params"] for it in events if it["method"] == "Network.requestWillBeSent"]
        assert {it["request"]["url"] for it in sent} - {"data:,"} == {url}
        assert chromium.get_log("browser") == []
        assert chromium.execute_script("return document.documentElement.scrollWidth") <= width
        script = "return [...document.querySelectorAll(arguments[0])].map(it => it.textContent)"
        return lambda css: [" ".join(text.split()) for text in chromium.execute_script(script, css)]

    return open_page


@pytest.fixture
def report(store, tmp_path, capsys):
    """Runs the command. Returns the file's URL, or the exit status and the message."""

    def run(*flags, path=tmp_path / "report.html"):
        with pytest.raises(SystemExit) as ended:
            main(["report", str(path), "--json", *(flags or ["--db", f"sqlite:///{database}"])])
        out, err = capsys.readouterr()
        return (ended.value.code, err) if err else Path(json.loads(out)["path"]).as_uri()

    database = store.database.path
    return run


@pytest.mark.parametrize("source", ["the daemon", "its database"])
def test_the_page_shows_what_was_tuned(store, tuned, daemon, report, visit, source):
    tuned(name="first job")
    store.observe(stored.report(Sample(64, (), 1000), Sample(64, SKEWED, 200)))
    texts = visit(report("--url", str(daemon.base_url)) if source == "the daemon" else report())
    assert texts(".target h2")[0].startswith("NVIDIA H100 80GB HBM3")
    (row,) = [row for row in texts(".winners tbody tr") if row.startswith("square")]
    assert re.search(r"4096x4096x4096, bfloat16 triton.tma 200.0 300.0 1.50. 69%$", row)
    assert texts(".roofline circle") == ["square 4096x4096x4096, bfloat16: 687.2 TFLOP/s"]
    assert "triton.tma other=1: wrong" in texts("#searches circle")
    assert re.search(r"in 4 groups, bfloat16 64 3.81. 1.4 1,200", texts("#loads tbody tr")[0])
    assert texts("#jobs tbody tr")[-1].startswith("1 first job NVIDIA H100 80GB HBM3 done 1 of 1")


def test_an_fp8_winner_s_roof_is_dashed_and_named(tuned, report, visit, chromium):
    tuned()
    tuned(
        Task(Problem(Site("dense", "float8_e4m3fn", None, 4096, 4096), 4096), (Load(4096),)), 90.0
    )
    assert visit(report())(".roofline p")[-1].startswith("The dashed roof is FP8's")
    script = "return [...document.querySelectorAll('.roof')].map(getComputedStyle)"
    dashes = chromium.execute_script(f"{script}.map(it => it.strokeDasharray)")
    assert [it == "none" for it in dashes] == [True, False]


def test_an_empty_database_says_what_to_do(report, visit):
    assert visit(report())(".notice") == ["No winners yet: gemmtune tune SOURCE finds some."]


@pytest.mark.parametrize("width", [1280, 390])
def test_users_text_stays_text(store, tuned, visit, chromium, tmp_path, width):
    text = MARKUP + "W" * 300
    families = {**GPU.families, "triton": {text: text}}
    target = Target(dataclasses.replace(GPU.device, name=text), families)
    best = Candidate(f"triton.{text}", {text: text})
    tuned(stored.task(label=text), target=target, best=best, name=text)
    store.observe(stored.report(Sample(64, SKEWED), target=target))
    number = validations.submit(store.database, target.device, "request", ())
    validations.claim(store.database, "test", target.device)
    validations.finish(store.database, number, "test", validations.Verdict("error", text))
    path = tmp_path / "page.html"
    path.write_bytes(render(store.database, (), [WorkerState(text, "lost", text + "\ud800", ())]))

    texts = visit(path.as_uri(), width)
    assert (texts("#x, script"), chromium.title) == ([], "gemmtune")
    named = (f"{part} .name" for part in (".winners", "#searches", "#loads", "#jobs"))
    for css in (*named, ".target h2", ".notice", "#workers li", ".roofline circle"):
        assert text in texts(css)[0], css


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_legible(tuned, report, visit, chromium, scheme):
    def luminance(colour):
        channels = (int(number) / 255 for number in re.findall(r"\d+", colour)[:3])
        linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05

    def used(css, name):
        script = "return [...document.querySelectorAll(arguments[0])].map("
        script += "it => getComputedStyle(it)[arguments[1]])"
        return {luminance(colour) for colour in chromium.execute_script(script, css, name)}

    tuned()
    visit(report(), scheme=scheme)
    for paper in used("body, .card", "backgroundColor"):
        assert (paper < 0.5) == (scheme == "dark")
        for ink in used("body *", "color") | used("text", "fill"):
            assert max(ink, paper) / min(ink, paper) >= 4.5


def test_the_page_needs_the_read_token(running):
    with running(access=Access("r" * 16, "w" * 16)) as daemon:
        assert daemon.get("/").status_code == 401
        headers = daemon.get("/", auth=("", "r" * 16)).headers
    assert (headers["content-type"], headers["refresh"]) == ("text/html; charset=utf-8", "30")


def test_a_report_replaces_only_a_report(report, store, tmp_path):
    assert report() == report()
    notes = tmp_path / "notes.html"
    notes.write_text("<!doctype html>\nmine")
    for path in (notes, tmp_path):
        code, message = report(path=path)
        assert (code, "is not a report" in message) == (2, True)
    assert notes.read_text().endswith("mine")
    assert "No such file" in report(path=tmp_path / "no" / "report.html")[1]
    assert "there is no database" in report("--db", f"sqlite:///{tmp_path}/mistyped.db")[1]
    assert not [*tmp_path.glob("*mistyped*"), *tmp_path.glob(".*")]


def test_the_readme_s_picture_is_small(store, tuned, tmp_path):
    program("chromium")
    for n in range(1, 13):
        tuned(stored.task(16 * n, f"problem {n}"), time_us=20.0 * n)
    path = tmp_path / "report.png"
    subprocess.run([sys.executable, PICTURE, store.database.path, path], check=True, timeout=300)
    with Image.open(path) as picture:
        assert picture.width == 1280
        assert 800 < picture.height <= 1400
        assert len(picture.getcolors()) > 32
    assert path.stat().st_size < 150_000


def test_the_api_page_links_every_type_and_keeps_text_as_text(daemon, visit, chromium, tmp_path):
    description = daemon.get("/openapi.json").json()
    assert daemon.get("/docs").text == render_api(description)
    link = {"$ref": "#/components/schemas/Site"}
    fields = {MARKUP: {"enum": [MARKUP], "default": MARKUP, "pattern": MARKUP}, "site": link}
    description["components"]["schemas"][MARKUP] = {"description": MARKUP, "properties": fields}
    description["paths"][MARKUP] = {"get": {"operationId": MARKUP, "responses": {}}}
    (path := tmp_path / "docs.html").write_text(render_api(description))
    visit(path.as_uri(), width=420)
    run = chromium.execute_script
    assert run("return document.title") == "gemmtune API"
    assert run("return document.querySelectorAll('script, #x').length") == 0
    assert run("return document.body.innerText").count(MARKUP) == 8
    assert run("return document.documentElement.scrollWidth") <= 420
    links = run("return [...document.links].filter(a => a.hash).map(a => a.hash.slice(1))")
    anchors = run("return [...document.querySelectorAll('section')].map(s => s.id)")
    assert {*map(unquote, links)} <= {*anchors}
    assert "at most 4096" in run("return document.getElementById('LookupRequest').innerText")


def test_a_site_has_its_job_s_name_as_text_and_its_work_in_words(store):
    swiglu = named_activation("swiglu", False, "bfloat16")
    site = Site("ragged_m", "bfloat16", None, 64, 32, groups=4, epilogue=swiglu)
    seen = Observation(site, (Sample(64, SKEWED),), names=(f"layers.*.{MARKUP}",))
    store.observe(ObservationRequest(GPU, (seen,)))
    page = render(store.database).decode()
    assert f">layers.*.{markupsafe.escape(MARKUP)}<" in page
    assert ">gate and up, SwiGLU<" in page
    assert "<script>" not in page
    assert "epilogue:" not in page
