import numpy as np
import pytest
import soundfile


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """A manifest of half-second tones: high ones for children, and low ones for adults."""
    return write_tones(tmp_path_factory.mktemp("people"), seconds=1)


@pytest.fixture(scope="session")
def beeps(tmp_path_factory):
    """The same, but brief, so that CTC has one place for each symbol."""
    return write_tones(tmp_path_factory.mktemp("beeps"), seconds=0.08)


def write_tones(folder, seconds):
    rng = np.random.default_rng(0)
    (folder / "audio").mkdir()
    lines = ["ID,wav,age,wrd"]
    for index in range(20):
        name, age, pitch, text = [("anna", 9, 2000, "a"), ("ben", 41, 300, "b")][index % 2]
        time = np.arange(6000 + 100 * index) / 16000
        audio = 0.3 * np.sin(2 * np.pi * pitch * time) * (time < seconds) + rng.normal(
            0, 0.01, len(time)
        )
        file = f"audio/{name}-{index // 2:02}.wav"
        soundfile.write(folder / file, audio, 16000)
        lines.append(f"{name}-{index // 2:02},{file},{age},{text}")
    (folder / "people.csv").write_text("\n".join(lines) + "\n")
    return folder / "people.csv"
