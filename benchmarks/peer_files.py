"""SpeechBrain's side of the jobs on files. Importing this loads no JAX.

    python -m benchmarks.peer_files JOB ARGUMENT...

SpeechBrain has no `cut` and no `export`, so it gets the least that they could take: writing pieces
whose lengths it is told, and loading a model and saving it.
"""

import os
import sys
from pathlib import Path

from speechbrain.dataio.dataio import read_audio, read_audio_info, write_audio
from speechbrain.utils.data_utils import get_all_files
from speechbrain.utils.parallel import parallel_map


def _duration(path: str) -> float:
    info = read_audio_info(path)
    return info.num_frames / info.sample_rate


def scan(folder: str, out: str) -> float:
    paths = get_all_files(folder, match_and=[".flac"])
    # Its default chunks of 8 are slower.
    options = {"process_count": len(os.sched_getaffinity(0)), "chunk_size": 512}
    seconds = list(parallel_map(_duration, paths, progress_bar=False, **options))
    rows = (f"{Path(path).stem},{each},{path}\n" for path, each in zip(paths, seconds, strict=True))
    Path(out).write_text("ID,duration,wav\n" + "".join(rows))
    return sum(seconds)


def cut(recording: str, out: str, *lengths: str) -> int:
    Path(out).mkdir()
    audio, sizes = read_audio(recording), list(map(int, lengths))
    for number, piece in enumerate(audio[: sum(sizes)].split(sizes)):
        write_audio(f"{out}/{number:06}.flac", piece, 16000)
    return sum(sizes)


def export(model: str, out: str) -> None:
    import torch

    from benchmarks.peer_tasks import encoder_of

    Path(out).mkdir()
    peer = encoder_of(Path(model))
    for name in ("model", "linear", "quantizer"):
        torch.save(peer.get_submodule(name).state_dict(), f"{out}/{name}.ckpt")


if __name__ == "__main__":
    print({job.__name__: job for job in (scan, cut, export)}[sys.argv[1]](*sys.argv[2:]))
