"""Makes the synthetic corpus in bestrq_jax/data/sample.

Run it in an environment of its own, as Piper is no dependency of the project:

    pip install piper-tts huggingface_hub soundfile soxr
    python scripts/make_sample_corpus.py

Piper's sampling cannot be seeded, so every run gives slightly different speech.
"""

import csv
import re
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

OUT = Path(__file__).parents[1] / "bestrq_jax/data/sample"
RATE = 16000
SHORTEST, LONGEST = 2.2, 4.0
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
SENTENCES = """\
The ferry leaves the harbour just after seven.
Please put the blue folder on the top shelf.
A thin layer of frost covered the garden.
We walked along the river until it got dark.
My neighbour keeps bees behind the old barn.
The kettle boiled while she read the letter.
Six zebras stood quietly beside the lake.
He fixed the gate with a piece of wire.
The library opens late on Thursday morning.
Fresh bread tastes best with a little butter.
Our train was delayed by a fallen tree.
She painted the kitchen a pale shade of green.
The children built a castle out of boxes.
Heavy rain is expected in the north tonight.
Turn left at the bridge and follow the path.
The orchestra played for nearly two hours.
I left my umbrella under the wooden bench.
A small fox crossed the road ahead of us.
They sell ripe peaches at the corner market.
The clock in the hall is five minutes slow.
Measure the window before you buy the glass.
His uncle repairs violins in a quiet village.
The moon rose slowly over the empty field.
Add a pinch of salt and stir the soup.
Nobody noticed the puzzle was missing a piece.
The pilot thanked us for waiting so long.
Young trees need water in a dry summer.
She found a silver coin beneath the stairs.
The museum has a room full of ancient maps.
We usually have lunch outside in June.
Thick fog hid the mountain all afternoon.
Bring a warm jacket and a pair of gloves.
The baker starts work long before sunrise.
A yellow boat drifted toward the island.
He wrote the address on the back of his hand.
The judge asked a very simple question.
Wild geese fly south when the days grow short.
Keep the spare key in the kitchen drawer.
The new bridge should be finished by spring.
Her voice echoed through the narrow valley.
Two cats were asleep on the garage roof.
The teacher drew a circle on the board.
Waves crashed against the rocks all night.
I would like a cup of tea with lemon.
The farmer counted his sheep once more.
Smoke curled from the chimney of the cottage.
They moved the piano into the front room.
A gentle breeze shook the apple blossom.
The shop on the square sells maps and candles.
Check the oil before you start the engine.
My sister is learning to play the trumpet.
The last bus stops outside the hospital.
Snow fell softly on the sleeping town.
He carried the heavy basket up the hill.
The photograph shows a house by the sea.
We planted onions next to the carrots.
An owl called twice from the edge of the wood.
She folded the blanket and closed the door.
The journey takes about an hour by road.
Bright lanterns hung above the busy street.
You can borrow my bicycle until Friday.
The dog buried its bone under the hedge.
A crowd gathered to watch the parade.
He always sharpens his pencil with a knife.
The well in the courtyard has run dry.
Choose a number between one and twelve.
The sailors mended their nets on the beach.
Our meeting was moved to the second floor.
Thunder rolled across the distant hills.
She keeps her jewels in a plain tin box.
The road to the castle is steep and rough.
I heard the whistle of the evening train.
Pour the mixture into a shallow dish.
The twins share a room above the bakery.
A spider spun its web across the window.
They enjoyed the view from the church tower.
The doctor told him to rest for a week.
Autumn leaves covered the village green.
""".splitlines()


def load_voice(name: str) -> PiperVoice:
    model, config = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    return PiperVoice.load(model, config)


def speak(voice: PiperVoice, sentence: str) -> np.ndarray:
    """Speaks faster or slower until the length is within bounds."""
    pace = 1.0
    while True:
        [chunk] = voice.synthesize(sentence, SynthesisConfig(length_scale=pace, volume=0.7))
        audio = np.pad(soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE), RATE // 10)
        if SHORTEST <= len(audio) / RATE <= LONGEST:
            return audio
        pace *= 1.1 if len(audio) / RATE < SHORTEST else 0.9


def noises(seconds: int = 4) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    time = np.arange(seconds * RATE) / RATE

    def coloured(slope: float) -> np.ndarray:
        spectrum = np.fft.rfft(random.standard_normal(len(time)))
        noise = np.fft.irfft(spectrum * np.maximum(np.fft.rfftfreq(len(time)), 0.003) ** -slope)
        return noise / noise.std()

    hum = sum(np.sin(2 * np.pi * 50 * n * time + random.uniform(0, 6)) / n for n in range(1, 20))
    clicks = random.standard_normal(len(time)) * (random.random(len(time)) < 0.004)
    return {
        "hiss": coloured(0),
        "rumble": coloured(1),
        "waves": coloured(0.5) * (1.2 + np.sin(2 * np.pi * 0.5 * time)),
        "hum": hum + 0.05 * coloured(0.5),
        "crackle": np.convolve(clicks, np.exp(-np.arange(40) / 8), "same") + 0.02 * coloured(0.5),
    }


def save(name: str, audio: np.ndarray) -> None:
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(OUT / name, audio, RATE, subtype="VORBIS", compression_level=0.85)


def main() -> None:
    rows = []
    for turn, (speaker, model) in enumerate(VOICES.items()):
        voice = load_voice(model)
        for number, sentence in enumerate(SENTENCES[turn :: len(VOICES)]):
            audio, name = speak(voice, sentence), f"{speaker}-{number:02}"
            save(f"speech/{name}.ogg", audio)
            words = re.sub("[^A-Z ]", "", sentence.upper())
            rows.append([name, len(audio) / RATE, f"speech/{name}.ogg", speaker, words])
    with (OUT / "speech.csv").open("w", newline="") as file:
        header = ["ID", "duration", "wav", "spk_id", "wrd"]
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    for name, noise in noises().items():
        save(f"noise/{name}.ogg", 0.5 * noise / np.abs(noise).max())


if __name__ == "__main__":
    main()
