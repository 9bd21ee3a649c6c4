"""The public corpora that `bestrq download` knows."""

from typing import NamedTuple

_OPENSLR = "https://www.openslr.org/resources"
_LIBRI_LIGHT = "https://dl.fbaipublicfiles.com/librilight/data"


class Archive(NamedTuple):
    url: str
    # As published: by OpenSLR beside each archive, and by Libri-Light in its data README.
    md5: str
    # The folder that it unpacks to.
    folder: str


class Download(NamedTuple):
    archives: tuple[Archive, ...]
    about: str
    # What to do next; `{out}` stands for the target folder.
    use: str


def _librispeech(resource: int, part: str, md5: str) -> Archive:
    return Archive(f"{_OPENSLR}/{resource}/{part}.tar.gz", md5, f"LibriSpeech/{part}")


def _part(part: str, hours: int, md5: str) -> tuple[str, Download]:
    key = {"train": "train", "dev": "valid", "test": "test"}[part.partition("-")[0]]
    use = f"--config.data.{key}={{out}}/LibriSpeech/{part}"
    about = f"{hours} h of read English, CC BY 4.0"
    return f"librispeech-{part}", Download((_librispeech(12, part, md5),), about, use)


def _libri_light(split: str, about: str, md5: str) -> tuple[str, Download]:
    archive = Archive(f"{_LIBRI_LIGHT}/{split}.tar", md5, split)
    use = f"bestrq cut {{out}}/{split} --out {{out}}/{split}_vad"
    return f"libri-light-{split}", Download((archive,), f"{about}, from LibriVox", use)


_MINI_LIBRISPEECH = Download(
    (
        _librispeech(31, "train-clean-5", "5df7d4e78065366204ca6845bb08f490"),
        _librispeech(31, "dev-clean-2", "6d7ab67ac6a1d2c993d050e16d61080d"),
    ),
    "5 h to train on and 2 h to validate, 460 MB, CC BY 4.0",
    "--config.data.train={out}/LibriSpeech/train-clean-5 "
    "--config.data.valid={out}/LibriSpeech/dev-clean-2",
)
_RIRS_NOISES = Download(
    (Archive(f"{_OPENSLR}/28/rirs_noises.zip", "e6f48e257286e05de56413b4779d8ffb", "RIRS_NOISES"),),
    "room responses and noises, 1.3 GB, Apache 2.0",
    "the responses in {out}/RIRS_NOISES/simulated_rirs and the noises in "
    "{out}/RIRS_NOISES/pointsource_noises",
)
_MUSAN = Download(
    (Archive(f"{_OPENSLR}/17/musan.tar.gz", "0c472d4fc0c5141eca47ad1ffeb2a7df", "musan"),),
    "music, speech and noise, 11 GB, CC BY 4.0",
    "the noises in {out}/musan/noise",
)

CATALOGUE = dict(
    [
        ("mini-librispeech", _MINI_LIBRISPEECH),
        _part("train-clean-100", 100, "2a93770f6d5c6c964bc36631d331a522"),
        _part("train-clean-360", 360, "c0e676e450a7ff2f54aeade5171606fa"),
        _part("train-other-500", 500, "d1a0fd59409feb2c614ce4d30c387708"),
        _part("dev-clean", 5, "42e2234ba48799c1f50f24a7926300a1"),
        _part("dev-other", 5, "c8d0bcc9cca99d4f8b62fcc847357931"),
        _part("test-clean", 5, "32fa31d27d2e1cad72775fee3f4849a9"),
        _part("test-other", 5, "fb5a50374b501bb3bac4815ee91d3135"),
        _libri_light("small", "577 h, 35 GB", "c49207eb86a8e8ac895561c37232041e"),
        _libri_light("medium", "5,193 h, 321 GB", "c75e7ac62471bfbf2db77528d62a9b74"),
        _libri_light("large", "51,934 h, 3.05 TB", "4dfbac018f50b99797ece101fc9f0c30"),
        ("rirs-noises", _RIRS_NOISES),
        ("musan", _MUSAN),
    ]
)
