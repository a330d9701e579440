"""Initialisation of a GMM and its alignments: a flat start, or a new decision tree."""

from pathlib import Path

from steps_py.gmm.config import GmmConfig
from steps_py.gmm.workspace import Workspace, get_alignment_rspecifier, get_feature_rspecifier
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import capture_output


def initialise_flat_start(workspace: Workspace) -> None:
    """Write a monophone model and equally spaced alignments."""
    features = f"ark:{workspace.job_dirs[0] / 'feats'}"
    dimension = int(capture_output(make_command("feat-to-dim", features, "-")))
    initialise = make_command(
        "gmm-init-mono",
        *(
            workspace.lang.path / "topo",
            dimension,
            workspace.model_path,
            workspace.staging_directory / "tree",
        ),
        shared_phones=workspace.lang.path / "phones" / "sets.int",
        train_feats=features,
    )
    workspace.jobs.run_locally("init", initialise)
    _compile_graphs(workspace)
    workspace.write_job_files(
        "ali",
        "align_equal",
        lambda job_dir: make_command(
            "align-equal-compiled",
            f"ark:{job_dir / 'graphs'}",
            get_feature_rspecifier(job_dir),
            "ark:-",
        ),
    )


def initialise_from_tree(workspace: Workspace, config: GmmConfig, old_model: Path) -> None:
    """Build a decision tree from the alignments of `old_model`, and convert them to it."""
    phones, topology, tree = (
        workspace.lang.path / "phones",
        workspace.lang.path / "topo",
        workspace.staging_directory / "tree",
    )
    statistics, clusters, questions, occupancies, single_gaussian_model = (
        workspace.scratch_dir / name
        for name in ("tree_stats", "clusters", "questions", "occs", "0.mdl")
    )
    job_statistics = workspace.write_job_files(
        "tree_stats",
        "acc_tree",
        lambda job_dir: make_command(
            "acc-tree-stats",
            *(old_model, get_feature_rspecifier(job_dir), get_alignment_rspecifier(job_dir), "-"),
            ci_phones=workspace.lang.silence,
        ),
    )
    workspace.jobs.run_locally(
        "tree",
        make_command("sum-tree-stats", statistics, *job_statistics),
        make_command("cluster-phones", statistics, phones / "sets.int", clusters),
        make_command("cat", "--", clusters, phones / "extra_questions.int")
        | make_command("compile-questions", topology, "-", questions),
        make_command(
            "build-tree",
            *(statistics, phones / "roots.int", questions, topology, tree),
            max_leaves=config.leaves,
            cluster_thresh=-1,
        ),
        make_command(
            "gmm-init-model",
            tree,
            statistics,
            topology,
            single_gaussian_model,
            write_occs=occupancies,
        ),
        make_command(
            "gmm-mixup",
            single_gaussian_model,
            occupancies,
            workspace.model_path,
            mix_up=config.leaves,
        ),
    )
    workspace.write_job_files(
        "ali",
        "convert_ali",
        lambda job_dir: make_command(
            "convert-ali",
            old_model,
            workspace.model_path,
            tree,
            get_alignment_rspecifier(job_dir),
            "ark:-",
        ),
    )
    _compile_graphs(workspace)


def _compile_graphs(workspace: Workspace) -> None:
    workspace.lang.write_word_ids(workspace.data, workspace.job_dirs)
    tree = workspace.staging_directory / "tree"
    workspace.write_job_files(
        "graphs",
        "graphs",
        lambda job_dir: workspace.lang.make_training_graph_command(
            tree, workspace.model_path, job_dir
        ),
    )
