"""The manual's commands are valid, and those that a reader meets first do their work."""

import csv
import re
import runpy
import shlex
import shutil
from importlib import resources
from pathlib import Path

import pytest
import soundfile

from bestrq_jax.cli import main, parse
from bestrq_jax.training.config import parse_overrides, read_config
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# The pages that are run, in order, and how many of their blocks.
RUN = {
    "quick_start": 5,
    "reports": 1,
    "pytorch": 1,
    "speaker_id": 1,
    "enhancement": 1,
    "seq2seq": 1,
}
BRIEF = ["--config.train.steps=2", "--config.data.buckets=1"]


def commands(page, blocks=None):
    """The words after `bestrq`, of the lines that are no synopsis."""
    text = "".join(re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)[:blocks])
    lines = text.replace("\\\n", "").replace("python -m bestrq_jax.main", "bestrq train")
    found = re.findall(r"(?m)(?:^| )bestrq ([^\[\n]*?)(?: [>&#].*)?$", lines)
    return [shlex.split(line) for line in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_have_real_options_and_keys_and_links_lead_somewhere(page):
    for words in commands(page):
        args = parse(words)
        if getattr(args, "config", "").startswith("configs/"):
            read_config(args.config, parse_overrides(args.overrides))
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_config_reference_is_up_to_date():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "config_reference.py"))
    assert (REPOSITORY / "docs" / "config.md").read_text() == script["reference"]()


def write_a_readers_files():
    """The built-in sample as MP3s, under every name that the pages use."""
    sample, rows = Path(str(resources.files("bestrq_jax.data"))) / "sample", []
    with (sample / "speech.csv").open() as file:
        for row in csv.DictReader(file):
            path = Path("speech", row["spk_id"], f"{row['ID']}.mp3")
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, *soundfile.read(sample / "speech" / f"{row['ID']}.ogg"))
            rows.append([path, row["wrd"], row["spk_id"]])
    for name, part in {"train": rows, "people": rows, "valid": rows[:3], "test": rows[:3]}.items():
        with Path(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["wav", "wrd", "spk_id"], *part])
    Path("more.txt").write_text("\n".join(text for _, text, _ in rows))
    for name in ("talk.mp3", "a.wav", "b.wav"):
        soundfile.write(name, *soundfile.read(rows[0][0]))
    for folder in ("more", "others", "other-speech", "calls"):
        for path, _, speaker in rows[::20]:
            Path(folder, speaker).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path(folder, speaker))
    for folder in ("noise", "other-noise"):
        shutil.copytree(sample / "noise", folder)


@pytest.mark.slow
def test_the_first_commands_of_the_pages_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    write_a_readers_files()
    for name, blocks in RUN.items():
        shutil.rmtree("exported", ignore_errors=True)
        found = commands(REPOSITORY / "docs" / f"{name}.md", blocks)
        assert found
        for words in found:
            main(words + BRIEF * (words[0] == "train"))
    assert len(re.findall(r"talk\.mp3\t", capsys.readouterr().out)) == 2
    made = ["frames/talk.npy", "report.html", "exported-ctc/pt_model.ckpt", "enhanced/talk.wav"]
    assert all(Path(name).stat().st_size for name in made)
