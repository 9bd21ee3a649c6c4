import pytest

from tests.cluster.hosts import Process, free_coordinator, member, quick
from tests.ctc.tones import TINY_CTC
from tests.support import command, logged


@pytest.mark.slow
def test_two_processes_pool_their_transcripts(ctc_run, tones, tmp_path):
    # At a rate of zero, the weights stay those of `ctc_run`.
    values = TINY_CTC | {f"data.{split}": tones / f"{split}.csv" for split in ("train", "test")}
    values |= {"data.valid": tones / "test.csv", "init_from": ctc_run, "train.steps": 1}
    values |= {"train.learning_rate": 0, "train.encoder_learning_rate": 0}
    flags = [f"--config.{key}={value}" for key, value in values.items()]
    run, coordinator, processes = tmp_path / "run", free_coordinator(), []
    try:
        for rank in range(2):
            (folder := tmp_path / str(rank)).mkdir()
            words = command("train", "--config=ctc", f"--workdir={run}", *member(rank, coordinator))
            processes.append(Process([*words, *flags], folder, env=quick()))
        for process in processes:
            process.ends_with(0)
    finally:
        for process in processes:
            process.kill()
    assert logged(run, "valid", "words") == logged(run, "test", "words") == [14]
    details = "evaluations/test.txt"
    assert (run / details).read_text() == (ctc_run / details).read_text()
