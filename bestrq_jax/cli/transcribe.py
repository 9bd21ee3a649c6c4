"""`bestrq transcribe`."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from bestrq_jax.cli import options
from bestrq_jax.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from bestrq_jax.audio.live import Live
    from bestrq_jax.inference.clips import Inputs
    from bestrq_jax.inference.transcripts import Transcript

_STDIN = "-"
_CHUNKS = ("chunk_size", "left_chunks")
_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt"}
_LONGEST_PIPED_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"AUDIO may also be {_STDIN} alone, for standard input."
    options.add_run_arguments(parser)
    options.add_audio_arguments(parser)
    parser.add_argument(
        "--format",
        choices=_SUFFIXES,
        default="text",
        help="text: path, tab, text; json: a line with word times; srt: subtitles",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="write a file for each input, in place of lines"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files in DIR")
    parser.add_argument("--stream", action="store_true", help="print text as the audio arrives")
    parser.add_argument(
        "--raw", type=int, metavar="RATE", help="standard input is 16-bit mono with no header"
    )
    options.add_chunk_arguments(parser)
    parser.add_argument(
        "--window-seconds", type=float, metavar="S", help="longer audio is taken in parts"
    )
    parser.add_argument("--nbest", type=int, metavar="N", help="list N hypotheses in the JSON")
    options.add_decoding_arguments(parser)


def run(args: argparse.Namespace) -> None:
    decode = options.decoding_settings(args)
    _check(args, decode)
    with options.loaded(args, "stream" if args.stream else "transcribe", "ctc") as model:
        model.require("transcribe", "ctc")
        if args.stream:
            _stream(model, args)
        else:
            sizes = options.given(args, (*_CHUNKS, "window_seconds", "batch_seconds", "nbest"))
            _whole(model, args, decode | sizes)


def _check(args: argparse.Namespace, decode: dict[str, Any]) -> None:
    if _STDIN in args.audio and (len(args.audio) > 1 or args.out is not None):
        raise UserError(f"standard input ({_STDIN}) goes alone, and without --out.")
    if args.raw is not None and args.audio != [_STDIN]:
        raise UserError(f"--raw describes standard input. Give {_STDIN} as AUDIO, or drop it.")
    if args.stream and (decode not in ({}, {"beam": 1}) or args.format != "text" or args.out):
        raise UserError(
            "--stream prints greedy text. For other decoding or output, drop it and give"
            " --chunk-size."
        )
    if args.nbest not in (None, 1) and args.format != "json":
        raise UserError("--nbest lists hypotheses in JSON. Add --format json.")


def _whole(model: Any, args: argparse.Namespace, settings: dict[str, Any]) -> None:
    from bestrq_jax.inference.loading import output_folder
    from bestrq_jax.training.run import write_whole

    inputs = _piped(args) if args.audio == [_STDIN] else _listed(args)
    files = []
    if args.out is not None:
        folder, suffix = output_folder(args.out), _SUFFIXES[args.format]
        files = [folder / f"{name}{suffix}" for name in inputs.names or ()]
        # Beside audio, a file of that name is likely to be its reference transcript.
        if not args.overwrite and (taken := next((f for f in files if f.exists()), None)):
            raise UserError(f"{taken} exists. Choose another --out, or pass --overwrite.")
    elif args.format == "srt" and len(inputs.clips) > 1:
        raise UserError("subtitles need a file for each input. Add --out DIR.")

    lines = {}
    for index, transcript in model.transcribe_inputs(inputs, **settings):
        text = _format(transcript, inputs.clips[index], args.format, alone=bool(files))
        lines[index] = "" if files else text
        if files:
            write_whole(files[index], text)
    sys.stdout.writelines(lines[index] for index in sorted(lines))
    left_out = inputs.left_out + len(inputs.clips) - len(lines)
    options.refuse_partial(len(lines), left_out, "transcribed")


def _format(transcript: "Transcript", clip: Any, form: str, *, alone: bool) -> str:
    if form == "srt":
        return transcript.to_srt()
    about = {"path": _STDIN}
    if utterance := getattr(clip, "utterance", None):
        about = {"path": str(utterance.path), "id": utterance.id}
    if form == "json":
        return transcript.to_json(**about) + "\n"
    return f"{transcript}\n" if alone else f"{about['path']}\t{transcript}\n"


def _stream(model: Any, args: argparse.Namespace) -> None:
    from bestrq_jax.audio.reading import SAMPLE_RATE, BadAudio

    def show(name: object, rate: int, pieces: Iterable["np.ndarray"]) -> None:
        stream = model.stream(sample_rate=rate, **options.given(args, _CHUNKS))
        print(name, end="\t", flush=True)
        try:
            for piece in pieces:
                print(stream.push(piece), end="", flush=True)
        finally:
            # Ctrl-C is how a microphone's stream ends, and must not cost its last word.
            print(stream.finish(), flush=True)

    if args.audio == [_STDIN]:
        return show(_STDIN, *_live(args))
    inputs, failed = _listed(args), 0
    clip: Any
    for clip in inputs.clips:
        try:
            show(clip.utterance.path, SAMPLE_RATE, _in_seconds(clip.blocks(), SAMPLE_RATE))
        except BadAudio as error:
            inputs.leave_out(error)
            failed += 1
    options.refuse_partial(len(inputs.clips) - failed, inputs.left_out + failed, "transcribed")


def _in_seconds(blocks: Iterable["np.ndarray"], rate: int) -> Iterator["np.ndarray"]:
    for block in blocks:
        yield from (block[start : start + rate] for start in range(0, len(block), rate))


def _listed(args: argparse.Namespace) -> "Inputs":
    from bestrq_jax.inference.clips import gather_named

    return gather_named(
        args.audio, channel=args.channel, root=args.root, warn_renamed=bool(args.out)
    )


def _live(args: argparse.Namespace) -> "Live":
    from bestrq_jax.audio.live import read_encoded, read_raw

    pipe: Any = sys.stdin.buffer
    return read_encoded(pipe, args.channel) if args.raw is None else read_raw(pipe, args.raw)


def _piped(args: argparse.Namespace) -> "Inputs":
    import numpy as np

    from bestrq_jax.inference.clips import gather

    (rate, arriving), pieces, samples = _live(args), [np.zeros(0, np.float32)], 0
    for piece in arriving:
        pieces.append(piece)
        if (samples := samples + len(piece)) > _LONGEST_PIPED_SECONDS * abs(rate):
            raise UserError("standard input is over an hour long. Give a file, or use --stream.")
    return gather(np.concatenate(pieces), sample_rate=rate, channel=None, root=None)
