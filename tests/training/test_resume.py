from tests.support import assert_same_weights, logged, train_tiny


def test_a_higher_step_count_carries_on_exactly(tmp_path, tiny_corpus, tiny_run):
    train_tiny(tmp_path, tiny_corpus, {"train.steps": 2})
    train_tiny(tmp_path, tiny_corpus)
    for name in ("step", "loss", "learning_rate", "audio_seconds"):
        assert logged(tmp_path, name=name) == logged(tiny_run, name=name)
    assert_same_weights(tmp_path, tiny_run)
