import json
import subprocess
import sys

import numpy as np
import pytest

import jspec
from jspec.data import corpus_folder
from jspec.storage.identity import digest
from tests.support.training import random_samples, rows_of


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(corpus_folder, "SHARD_TOKENS", 500)


@pytest.fixture
def stored(tmp_path):
    jspec.Corpus(random_samples(60)).save(tmp_path)
    return jspec.Corpus.load(tmp_path)


@pytest.mark.parametrize("part", [slice(None), slice(7, 50), slice(None, None, 9)])
def test_a_stored_corpus_answers_as_its_samples_would(stored, part):
    samples, corpus = random_samples(60)[part], stored[part]
    assert rows_of(corpus) == rows_of(samples) and corpus.tokens == sum(one.supervised.sum() for one in samples)
    assert corpus.digest() == digest([digest([one.token_ids.tolist(), one.spans]) for one in samples])
    counts = np.bincount(np.concatenate([one.token_ids[one.supervised] for one in samples]), minlength=30)
    assert corpus.token_counts(30).tolist() == counts.tolist()
    assert (corpus + corpus + jspec.Corpus(samples)).token_counts(30).tolist() == (3 * counts).tolist()


def test_its_samples_read_as_a_list_that_cannot_be_changed(stored):
    extra = random_samples(1, seed=1)
    assert len(stored.samples + extra) == len(extra + stored.samples) == 61
    assert [one for one in stored.samples if one not in stored.samples[:50]] == stored.samples[50:]
    assert stored.samples == random_samples(60) != stored[1:].samples
    assert (stored[1:] + jspec.Corpus(extra)).digest() == jspec.Corpus(random_samples(60)[1:] + extra).digest()
    with pytest.raises(TypeError):
        stored.samples[0] = extra[0]


def test_a_damaged_cut_off_or_missing_shard_is_refused_by_name(stored, tmp_path):
    path = tmp_path / "part-0-of-1-00001.arrow"
    whole, expected, refusals = path.read_bytes(), rows_of(stored), 0
    rng = np.random.default_rng(0)
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in rng.integers(len(whole), size=150))
    for content in (b"", whole[:-20], whole[: len(whole) // 2], *flipped):
        path.unlink()
        path.write_bytes(content)
        try:
            assert rows_of(jspec.Corpus.load(tmp_path)) == expected  # The byte was padding.
        except jspec.JspecError as error:
            refusals += f"{path} is damaged" in str(error)
    assert refusals > 75
    path.unlink()
    with pytest.raises(jspec.JspecError, match=f"{path} is missing"):
        jspec.Corpus.load(tmp_path)


def test_processes_append_at_once(tmp_path):
    script = (
        "import sys, numpy as np; from jspec.data.corpus import Corpus, CorpusSample as S\n"
        "for n in range(10): Corpus([S(np.array([int(sys.argv[2]), n]), ((1, 2),))]).save(sys.argv[1], append=True)"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path, str(number)]) for number in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert sorted(one.token_ids.tolist() for one in jspec.Corpus.load(tmp_path)) == [
        [a, b] for a in range(3) for b in range(10)
    ]


def test_appending_keeps_what_was_there_first(stored, tmp_path):
    jspec.Corpus(random_samples(5, seed=1)).save(tmp_path, append=True)
    assert rows_of(jspec.Corpus.load(tmp_path)) == rows_of([*stored, *random_samples(5, seed=1)])


def test_a_mix_has_its_weights_throughout_and_loses_nothing(stored):
    small = jspec.Corpus([jspec.CorpusSample(np.full(9, 99), ((4, 9),))] * 4)
    mixed = jspec.Corpus.mix([stored, small], [3, 1])
    assert rows_of(one for one in mixed if one.token_ids[0] != 99) == rows_of(stored)
    for part in (mixed, mixed[: len(mixed) // 2]):
        assert part.token_counts(100)[99] / part.tokens == pytest.approx(0.25, abs=0.03)
    assert len(jspec.Corpus.mix([stored, small])) == 64
    with pytest.raises(jspec.JspecError, match="2 corpora but 1 weights"):
        jspec.Corpus.mix([stored, small], [1])


KEPT = [{"prompt": "a", "completion": "b"}]


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["samples.jsonl", "part-0-of-1-00000.arrow", "corpus.json"])
def test_no_writer_touches_a_folder_of_other_files(name, target, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    (tmp_path / ".lock").write_text("mine")
    corpus, before = jspec.Corpus(random_samples(3)), contents(tmp_path)
    for write in (
        lambda: corpus.save(tmp_path),
        lambda: corpus.save(tmp_path, append=True),
        lambda: jspec.build_corpus(target, None, KEPT, jspec.CorpusConfig(keep_replies=True), out=tmp_path),
    ):
        with pytest.raises(jspec.JspecError, match=r"already holds other files|jspec did not write it"):
            write()
        assert contents(tmp_path) == before


def test_a_corpus_is_not_replaced_by_another_and_leaves_the_users_files_in_it_alone(stored, tmp_path):
    for name in ("samples.jsonl", "mine-00007.arrow"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(jspec.JspecError, match="made with other settings"):
        stored[:5].save(tmp_path)
    stored[:5].save(tmp_path, append=True)
    assert len(jspec.Corpus.load(tmp_path)) == 65 and (tmp_path / "samples.jsonl").read_text() == "mine"


def test_a_finished_corpus_of_any_format_is_only_read_on_read_only_storage(target, tmp_path, monkeypatch):
    def build(folder):
        return rows_of(jspec.build_corpus(target, None, KEPT, jspec.CorpusConfig(keep_replies=True), out=folder))

    rows, header = build(tmp_path / "new"), json.loads((tmp_path / "new/corpus.json").read_text())
    (old := tmp_path / "old").mkdir()
    header["settings"]["max_length"] = 1024
    (old / "corpus.json").write_text(json.dumps(header | {"format_version": 1}))
    (old / "samples.jsonl").write_text(json.dumps(rows[0]) + "\n")
    monkeypatch.setattr("os.access", lambda *_, **__: False)  # Permissions would not stop root.
    for folder in (tmp_path / "new", old):
        before = contents(folder)
        assert build(folder) == rows_of(jspec.Corpus.load(folder)) == rows and contents(folder) == before
