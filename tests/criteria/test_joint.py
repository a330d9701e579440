import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.criteria.lattice import reference
from steps_py.criteria.lattice.config import MmiConfig
from steps_py.criteria.lattice.graph_scores import LmScores, TransitionScores
from steps_py.criteria.lattice.joint import JointCriterion
from steps_py.criteria.lattice.objectives import Mmi
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.archive import write_int_entry
from steps_py.kaldi.lattice import read_lattices
from steps_py.kaldi.objects import read_ints
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.langdir import LangDir
from steps_py.models.inputs import FeaturePipeline
from steps_py.models.model import Model, load_model, save_model
from steps_py.models.network import Layer, Network
from steps_py.train.trainer import Trainer
from tests.support import (
    TRANSITIONS,
    call_senone,
    compute_best_path_costs,
    compute_weight_changes,
    decode_scores,
    make_random_lattice,
    parse_archive,
    parse_lattice,
    run_failing_command,
    run_kaldi,
    write_feature_dir,
)


def compute_transition_costs(model, log_probs):
    """Return each transition-id's cost in a Kaldi graph, with a self-loop scale of 0.1."""
    p, loops = np.exp(log_probs), model.steps == 0
    q = np.bincount(model.states[1:], (p * loops)[1:])[model.states]
    return np.where(loops, -0.1 * log_probs, -0.1 * np.log(1 - q) - np.log(p / (1 - q)))


def compute_lm_offset(lm, words):
    column = {word: number for number, word in enumerate(lm.words, 1)}
    columns = [column[word] for word in words if word in column]
    gain = lm.offsets[[*columns, 0]].sum()
    return (gain + lm.pairs[[0, *columns], [*columns, 0]].sum() if lm.with_history else gain).item()


class RandomProblem:
    """A random lattice whose reference had to be added, and random learned scores."""

    def __init__(self, seed, with_history):
        text, self.paths = make_random_lattice(seed)
        rng, frames = np.random.default_rng(seed), len(self.paths[0][1])
        words, ids = [1, 2, 3, 3, 2, 1, 1, 2], rng.integers(1, 10, frames).astype(np.int32)
        self.paths.append((words, ids, 1.5, 0))
        self.log_likelihoods = torch.tensor(rng.normal(0, 5, (frames, 5)))
        self.transitions = TransitionScores(TRANSITIONS, 0.1)
        self.lm = LmScores([1, 2, 3] if with_history else [1, 3], with_history)
        for parameter in (*self.transitions.parameters(), *self.lm.parameters()):
            parameter.data = torch.tensor(rng.normal(size=parameter.shape))
        lattice = reference.add_reference_path(parse_lattice(text), words, ids, 1.5)
        self.lattice, self.features = self.lm.label_arcs(lattice)
        self.path = reference.find_word_path(self.lattice, words)

    def compute_loss(self):
        """Return the loss, and set all gradients."""
        offsets, gradient = (self.transitions(), self.lm()), torch.zeros_like(self.log_likelihoods)
        mmi = Mmi(MmiConfig(0.2, 0.7, drop_frames=False), TRANSITIONS, [1])
        criterion = JointCriterion(mmi, *(values.detach().numpy() for values in offsets))
        metrics = criterion(self.log_likelihoods, self.lattice, self.features, self.path, gradient)
        torch.autograd.backward(
            offsets,
            [torch.tensor(criterion.id_gradients), torch.tensor(criterion.feature_gradients)],
        )
        self.log_likelihoods.grad = 0.2 * gradient
        return metrics["loss"].item()


@given(st.integers(0, 10**6), st.booleans())
def test_loss_equals_path_enumeration(seed, with_history):
    problem = RandomProblem(seed, with_history)
    log_probs = np.append(0, problem.transitions.compute_log_probs().detach())
    np.testing.assert_allclose(np.bincount(TRANSITIONS.states[1:], np.exp(log_probs[1:])), 1)
    old, new = (
        compute_transition_costs(TRANSITIONS, values)
        for values in (TRANSITIONS.log_probs, log_probs)
    )
    scores = [
        0.2 * problem.log_likelihoods[np.arange(len(ids)), TRANSITIONS.pdfs[list(ids)]].sum().item()
        - 0.7 * (cost + (new - old)[list(ids)].sum() - compute_lm_offset(problem.lm, words))
        for words, ids, cost, _ in problem.paths
    ]
    assert problem.compute_loss() == pytest.approx(
        np.logaddexp.reduce(scores) - scores[-1], abs=1e-5
    )


@given(st.integers(0, 10**6), st.booleans())
def test_gradients_equal_finite_differences(seed, with_history):
    problem = RandomProblem(seed, with_history)
    problem.compute_loss()
    groups = [problem.log_likelihoods, problem.transitions.changes, problem.lm.offsets]
    groups += [problem.lm.pairs] * with_history
    for values, gradient in [(group.data, group.grad.clone()) for group in groups]:
        direction, losses = torch.randn(values.shape, dtype=torch.float64), []
        for step in (1e-5, -2e-5, 1e-5):
            values += step * direction
            losses.append(problem.compute_loss())
        derivative = (gradient * direction).sum().item()
        assert derivative == pytest.approx((losses[0] - losses[1]) / 2e-5, abs=1e-6)


def test_inserted_reference_cost_equals_decoder_graph_cost(work_directory, step):
    lang, dnn, data = (
        LangDir(work_directory / "data/lang"),
        work_directory / "exp/dnn",
        DataDir(work_directory / "data-fmllr/train_cv"),
    )
    texts, alignments = (
        lang.read_word_ids(data),
        dict(read_alignments(work_directory / "exp/dnn_ali")),
    )
    costs = reference.compute_word_costs(step, lang, texts, work_directory / "exp/dnn_ali")
    id_costs = TransitionScores(
        TransitionModel.from_file(dnn / "final.mdl"), 0.1
    ).get_initial_costs()
    call_senone("forward", dnn, data.path, f"ark:{step.scratch_directory / 'ark'}")
    decoded = compute_best_path_costs(
        dnn, work_directory / "exp/tri3/graph", step.scratch_directory / "ark", 0.1
    )
    differences = [
        decoded[path] - costs[name] - id_costs[alignments[name]].sum()
        for name in texts
        if (path := (name, tuple(texts[name]), tuple(alignments[name]))) in decoded
    ]
    assert len(differences) > 2
    np.testing.assert_allclose(differences, 0, atol=0.01)


def make_joint_command(work_directory, data, output_directory, *options):
    inputs = (
        work_directory / "exp/dnn",
        work_directory / "exp/dnn_ali",
        work_directory / "exp/dnn_joint_lats",
    )
    return (
        "train-joint",
        "--num-iters=1",
        *options,
        data,
        work_directory / "data/lang",
        *inputs,
        output_directory,
    )


@pytest.mark.usefixtures("disable_restarts")
def test_gradient_at_zero_offsets_equals_nnet1(work_directory, tmp_path):
    """On a lattice that has the aligned path, which nnet1 takes for the numerator."""
    dnn, lang, lats = (
        work_directory / "exp/dnn",
        work_directory / "data/lang",
        work_directory / "exp/dnn_joint_lats",
    )
    train = DataDir(work_directory / "data-fmllr/train")
    texts, alignments = (
        LangDir(lang).read_word_ids(train),
        dict(read_alignments(work_directory / "exp/dnn_ali")),
    )
    lattice_depths = {}
    for name, lattice in read_lattices(lats):
        path = reference.find_word_path(lattice, texts[name])
        if path is not None and np.array_equal(lattice.select_arcs(path).ids, alignments[name]):
            lattice_depths[name] = len(lattice.ids) / lattice.num_frames
    name = max(lattice_depths, key=lattice_depths.get)
    train.write_subset([name], tmp_path / "data")
    with (tmp_path / "ali").open("wb") as stream:
        write_int_entry(stream, name, alignments[name])
    run_kaldi(
        *("nnet-train-mmi-sequential", "--learn-rate=0.5", "--acoustic-scale=0.03"),
        f"--feature-transform={dnn}/final.feature_transform",
        f"--class-frame-counts={dnn}/ali_train_pdf.counts",
        *(dnn / "final.nnet", dnn / "final.mdl", f"scp:{tmp_path / 'data/feats.scp'}", "ark:-"),
        *(f"ark:{tmp_path / 'ali'}", tmp_path / "kaldi.nnet"),
        stdin=run_kaldi("gzip", "-dc", *lats.glob("lat.*.gz")),
    )
    options = ("--learn-rate=0.5", "--acwt=0.03", "--precision=fp32", "--frozen-iters=0")
    call_senone(*make_joint_command(work_directory, tmp_path / "data", tmp_path / "ours", *options))
    for actual, expected in compute_weight_changes(
        dnn / "final.nnet", tmp_path / "ours", tmp_path / "kaldi.nnet"
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("bigram_words", [0, 500])
def test_rebuilt_graph_adds_learned_offsets_to_path_costs(
    work_directory, tmp_path, monkeypatch, bigram_words
):
    modules, fit = [], Trainer.fit_task
    monkeypatch.setattr(
        Trainer,
        "fit_task",
        lambda self, task, **options: (modules.append(self.module), fit(self, task, **options)),
    )
    options = ("--learn=transitions,lm", "--acwt=0.02", "--bigram-words", bigram_words)
    call_senone(
        *make_joint_command(
            work_directory, work_directory / "data-fmllr/train", tmp_path / "new", *options
        )
    )
    new, dnn = tmp_path / "new", work_directory / "exp/dnn"
    assert (
        load_model(new).network.layers[0].weight == load_model(dnn).network.layers[0].weight
    ).all()
    call_senone("mkgraph", new / "lang", new, new / "graph")
    call_senone("forward", dnn, work_directory / "data-fmllr/dev", f"ark:{tmp_path / 'ark'}")
    before = compute_best_path_costs(dnn, work_directory / "exp/tri3/graph", tmp_path / "ark", 0.1)
    after = compute_best_path_costs(new, new / "graph", tmp_path / "ark", 0.1)
    _, transitions, lm = modules[-1]
    id_offsets, parts = transitions().detach().numpy(), []
    for path in before.keys() & after.keys():
        parts.append((compute_lm_offset(lm, path[1]), id_offsets[list(path[2])].sum()))
        assert before[path] - after[path] == pytest.approx(sum(parts[-1]), abs=0.01)
    assert len(parts) > 20
    assert (np.abs(parts).max(0) > 0.1).all()


def test_lattices_of_another_grammar_raise_an_error(work_directory, tmp_path, capsys):
    inputs = (
        work_directory / "exp/dnn",
        work_directory / "exp/dnn_ali",
        work_directory / "exp/dnn_denlats",
        tmp_path,
    )
    message = run_failing_command(
        capsys,
        "train-joint",
        work_directory / "data-fmllr/train",
        work_directory / "data/lang",
        *inputs,
    )
    assert "give make-denlats the decoding --graph" in message


class HomophoneTask:
    """Two pairs of words with equal acoustic scores, which only the LM or durations distinguish.

    RIGHT and WRITE have one phone. LONG and SHORT have two, which the network cannot tell apart.
    """

    def __init__(self, path, step):
        self.path, lang = path, path / "lang"
        write_table(path / "lexicon.txt", {"RIGHT": "r", "WRITE": "r", "LONG": "a", "SHORT": "b"})
        # At first the grammar prefers RIGHT to WRITE, and SHORT to LONG.
        write_lines(path / "text", ["RIGHT", "WRITE", "LONG", "SHORT"] * 5 + ["RIGHT", "SHORT"])
        call_senone("train-lm", "--order=1", path / "text", path / "lm")
        call_senone("prepare-lang", "--sil-prob=0", path / "lexicon.txt", path / "lm/lm.arpa", lang)
        hmm = path / "hmm"
        hmm.mkdir()
        shared = f"--shared-phones={lang / 'phones/sets.int'}"
        run_kaldi("gmm-init-mono", shared, lang / "topo", 2, hmm / "final.mdl", hmm / "tree")
        transitions = TransitionModel.from_file(hmm / "final.mdl")
        names = {int(number): name for name, number in read_table(lang / "phones.txt").items()}
        network = Network(6, [0], [Layer(6, transitions.num_pdfs, None)])
        for letter, first in {"r": 0, "a": 3, "b": 3}.items():
            phone_ids = [phone for phone, name in names.items() if name.startswith(letter)]
            pdfs = np.unique(transitions.pdfs[np.isin(transitions.phones, phone_ids)])
            network.layers[0].weight.data[pdfs.tolist(), [first, first + 1, first + 2]] = 100.0
        counts = np.ones(transitions.num_pdfs, np.float32)
        self.model = step.staging_directory
        save_model(step, Model(network, FeaturePipeline(), counts), hmm)
        call_senone("mkgraph", lang, self.model, path / "graph")

    def write_data(self, name, words_and_lengths):
        """`words_and_lengths` holds each utterance's word and its length in frames."""
        features = {
            f"u{n:03}": np.eye(6)[3 * (word in ("LONG", "SHORT")) + np.r_[0, [1] * (frames - 2), 2]]
            for n, (word, frames) in enumerate(words_and_lengths)
        }
        write_feature_dir(self.path / name, features)
        write_table(
            self.path / name / "text",
            {f"u{n:03}": word for n, (word, _) in enumerate(words_and_lengths)},
        )
        return self.path / name

    def decode_words(self, model, graph):
        lattices = decode_scores(model, graph, self.path / "scores", 0.1)
        best = run_kaldi(
            "lattice-best-path", "--acoustic-scale=0.1", "ark:-", "ark:-", stdin=lattices
        )
        words = {number: word for word, number in LangDir(self.path / "lang").words.items()}
        return [
            " ".join(words[number] for number in ids)
            for ids in parse_archive(best, read_ints).values()
        ]


def test_learned_lm_and_transition_scores_change_decoder_output(tmp_path, step):
    task = HomophoneTask(tmp_path, step)
    model, lang, graph = task.model, tmp_path / "lang", tmp_path / "graph"
    train = task.write_data(
        "train", [("WRITE", 8)] * 40 + [("RIGHT", 8)] * 5 + [("LONG", 40), ("SHORT", 4)] * 30
    )
    test = task.write_data("test", [("WRITE", 8), ("LONG", 40), ("SHORT", 4)])
    call_senone("forward", model, test, f"ark:{tmp_path / 'scores'}")
    assert task.decode_words(model, graph) == ["RIGHT", "SHORT", "SHORT"]
    call_senone("align", train, lang, model, tmp_path / "ali")
    call_senone("make-denlats", "--graph", graph, train, lang, model, tmp_path / "lats")
    outputs = {}
    for groups in ("lm", "transitions", "transitions,lm"):
        new = tmp_path / groups.replace(",", "_")
        call_senone(
            "train-joint",
            "--learn",
            groups,
            train,
            lang,
            model,
            tmp_path / "ali",
            tmp_path / "lats",
            new,
        )
        call_senone("mkgraph", new / "lang", new, new / "graph")
        outputs[groups] = task.decode_words(new, new / "graph")
    assert outputs["transitions,lm"] == ["WRITE", "LONG", "SHORT"]
    assert outputs["transitions"] == ["RIGHT", "LONG", "SHORT"]
    assert outputs["lm"][0] == "WRITE"
    assert outputs["lm"][1] == outputs["lm"][2]
