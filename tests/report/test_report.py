import json
import shutil
from html.parser import HTMLParser

import pytest

from bestrq_jax.cli import main
from bestrq_jax.errors import UserError
from bestrq_jax.report.page import write_report
from tests.asr.stages import train_asr
from tests.ctc.tones import train_ctc, write_corpus
from tests.enhancement.tiny import noise, request, write
from tests.speaker.voices import train_voices, write_voices
from tests.support import logged, train_tiny

MARKUP = "<img src=x onerror=alert(1)>&amp;$x^$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]

    def pictures(self):
        return [attributes["alt"] for name, attributes in self.tags if name == "img"]


def report(folder, *runs, **options):
    write_report(runs, folder / "report.html", **options)
    return Page(folder / "report.html")


def test_runs_are_compared_and_their_names_stay_text(tmp_path, tiny_run):
    first, second = (shutil.copytree(tiny_run, tmp_path / name) for name in ("a", MARKUP))
    config = json.loads((second / "config.json").read_text())
    config["train"]["warmup_steps"] = 77
    (second / "config.json").write_text(json.dumps(config))
    page = report(tmp_path, first, second, first, examples=False)
    assert page.after("Settings that differ", 6) == ["a", MARKUP, "train.warmup_steps", "3", "77"]
    assert page.after("valid loss", 1) == [f"{min(logged(first, 'valid', 'loss')):.4g}"]
    assert {"loss", "accuracy", "audio_seconds_per_second"} <= set(page.pictures())
    assert all(each["src"].startswith("data:") for _, each in page.tags if "src" in each)


@pytest.mark.slow
def test_a_run_whose_audio_is_gone_keeps_its_curves_and_takes_other_data(tmp_path, tiny_corpus):
    run = train_tiny(tmp_path / "run", shutil.copytree(tiny_corpus, tmp_path / "audio"))
    shutil.rmtree(tmp_path / "audio")
    page = report(tmp_path, run)
    assert "loss" in page.pictures() and any(t.startswith("No examples") for t in page.texts)
    assert "Code usage, of 64" in report(tmp_path, run, data=str(tiny_corpus)).pictures()


def test_mistakes_are_named_and_no_other_file_is_replaced(tmp_path, tiny_run, capsys):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="is not a report"):
        report(tmp_path, tiny_run)
    assert (tmp_path / "report.html").read_text() == "mine"
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path / "absent"), "--out", str(tmp_path / "new.html")])
    assert "absent" in capsys.readouterr().err and not (tmp_path / "new.html").exists()
    with pytest.raises(UserError, match="up to 10 runs"):
        report(tmp_path, *map(str, range(11)))


def train_enhancer(folder):
    from bestrq_jax.training.trainer import train

    for index in range(8):
        write(folder / f"clean/{index}.wav", noise(12000, index))
        write(folder / f"noisy/{index}.wav", noise(12000, index) + noise(12000, 9) / 2)
    assert train(request({"data.train": folder / "noisy", "train.steps": 2}), folder / "enhancer")
    return folder / "enhancer"


@pytest.mark.slow
def test_all_five_tasks_open_in_a_browser_with_no_request_and_no_error(tmp_path, tiny_run):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    for seed, (name, count) in enumerate({"train": 60, "valid": 7}.items()):
        write_corpus(tmp_path, name, count, seed)
    manifest = tmp_path / "valid.csv"
    manifest.write_text(manifest.read_text().replace(".flac,", ".flac,<SCRIPT>X</SCRIPT> ", 1))
    voices = write_voices(tmp_path / "voices")
    (voices / "ana").rename(voices / MARKUP)
    brief = {"train.steps": 2}
    runs = [
        tiny_run,
        train_ctc(tmp_path / "ctc", tmp_path, brief),
        train_asr(tmp_path / "asr", tmp_path, brief),
        train_voices(tmp_path / "speaker", voices),
        train_enhancer(tmp_path),
    ]
    write_report(runs, out := tmp_path / "report.html")

    events = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        for kind in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda ask: ask.url.startswith("data:") or events.append(ask.url))
        page.goto(out.as_uri())
        assert page.locator(".problem, script").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
        assert page.locator("img[alt^='Code usage'], img[alt$='orange ones missed']").count() == 2
        assert page.locator(".aligned", has_text="<SCRIPT>X</SCRIPT>").count() == 2
        assert page.locator(".confusions tbody th").all_inner_texts() == [MARKUP, "bo b", "zoë"]
        diagonal = [page.locator(".confusions td").nth(4 * n).inner_text() for n in range(3)]
        assert diagonal == ["3"] * 3
        for player in page.locator("audio").all():
            played = "async audio => { await audio.play(); return audio.duration }"
            assert player.evaluate(played) == pytest.approx(0.75)
        assert page.locator("audio").count() == 3
    assert events == [out.as_uri()]
