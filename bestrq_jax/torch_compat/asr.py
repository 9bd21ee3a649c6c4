"""The recogniser against SpeechBrain's template, and the folders of its `EncoderDecoderASR`."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.console import say
from bestrq_jax.data.tokenizer import load_tokenizer
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat import asr_hyperparams, files, labels, lm, normaliser, seq2seq_tables
from bestrq_jax.torch_compat.conformer import ConformerConverter, encoder_sizes
from bestrq_jax.torch_compat.converter import Converter, Export, Found
from bestrq_jax.torch_compat.seq2seq_settings import recogniser_settings
from bestrq_jax.torch_compat.source import Source
from bestrq_jax.torch_compat.table import Arrays, Shaped, Table

_LOADABLES = {"asr": "asr_model", "normalizer": "normalize", "tokenizer": "tokenizer"}
_NORMALISERS = (normaliser.PRETRAINING_FILE, normaliser.FINE_TUNING_FILE)
# Older versions also stored dictionaries of statistics by speaker.
_STATISTICS = tuple(pair.theirs.partition(".")[2] for pair in normaliser.PAIRS)


class ASRConverter(ConformerConverter):
    needs = (
        *(f"{stem}.ckpt" for stem in ("asr", "model", "lm", *_NORMALISERS)),
        labels.TOKENIZER_FILE,
    )

    def table(self, config: ConfigDict) -> Table:
        if config.model.encoder == "conformer":
            return seq2seq_tables.conformer_recogniser()
        return seq2seq_tables.crdnn_recogniser(config.model)

    def export(self, config: ConfigDict, weights: Shaped, assets: Path) -> Export:
        tokenizer, ours = load_tokenizer(assets), self.states(config, weights, assets)
        states = {"asr": ours["model"], "normalizer": ours[normaliser.FINE_TUNING_FILE]}
        loadables, lm_text = dict(_LOADABLES), ""
        if stored := lm.stored_weights(assets):
            lm_text, lm_states = lm.lm_export(stored)
            states, loadables = states | lm_states, loadables | {"lm": "lm_model"}
        options, decode = config.model.to_dict(), config.decode.to_dict()
        text = asr_hyperparams.render(options, decode, tokenizer.size, lm_text)
        building, others = lm.tokenizer_export(tokenizer)
        note = "speechbrain.inference.EncoderDecoderASR.from_hparams loads the folder."
        return Export(states, text + building, loadables, others, [note])

    def read(self, origin: Source, assets: Path) -> Found:
        tensors, source = origin.tensors("model", "asr"), str(origin.folder)
        if any(key.startswith(f"{seq2seq_tables.ENCODER}.1.transformer.") for key in tensors):
            values = encoder_sizes(tensors, seq2seq_tables.ENCODER, source)
            sizes = seq2seq_tables.decoder_sizes(tensors, source) | {"encoder": "conformer"}
        else:
            encoder, decoder = seq2seq_tables.recogniser_sizes(tensors, source)
            values, sizes = {}, encoder | decoder | {"encoder": "crdnn"}
        tokens = int(sizes.pop("vocabulary"))
        lm.read_tokenizer(origin, tokens).save(assets)
        _keep_language_model(origin, tokens, assets)
        if origin.find(*_NORMALISERS):
            tensors |= origin.tensors(*_NORMALISERS, only=_STATISTICS)
        return Found(tensors, values | {f"model.{key}": size for key, size in sizes.items()})

    def settings(self, hyperparams: Path) -> dict[str, Any]:
        return recogniser_settings(hyperparams)

    def weights(
        self, tensors: Arrays, config: ConfigDict, shapes: Shaped, origin: Source, assets: Path
    ) -> Arrays:
        if config.model.encoder == "conformer":
            return super().weights(tensors, config, shapes, origin, assets)
        tensors = normaliser.with_statistics(tensors, config.model.mels)
        return Converter.weights(self, tensors, config, shapes, origin, assets)


def _keep_language_model(origin: Source, vocabulary: int, assets: Path) -> None:
    """The template keeps it in `save/`, above its checkpoints."""
    holder = next((each for each in origin.and_above() if each.find("lm")), None)
    if holder is None:
        say(f"{origin.folder} has no lm.ckpt, so the run decodes without a language model.")
        return
    weights = lm.lm_weights(holder.tensors("lm"), str(holder.folder))
    if len(weights["embedding"]) != vocabulary:
        raise UserError(
            f"{holder.find('lm')} has {len(weights['embedding']):,} tokens, but the recogniser has"
            f" {vocabulary:,}, so it is of another tokenizer. Import a copy without that file."
        )
    (assets / lm.STORED).write_bytes(files.encode(weights, files.SAFETENSORS))
