"""From a model's scores to tokens: CTC, beam search and its scorers."""
