"""Model directories of earlier and later releases."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from steps_py.core.errors import SenoneError
from steps_py.kaldi.objects import save_text_vector
from steps_py.models.layout import read_criterion
from steps_py.models.model import load_model, save_model
from steps_py.records.step import StepSpec, open_step
from tests.support import call_senone, parse_archive, run_failing_command, write_feature_dir

LAYER = {"inputs": 2, "outputs": 2, "activation": None, "weight_rate": 1, "bias_rate": 0.1}
FORMAT_1 = {
    "format": 1,
    "features": {"cmvn_opts": None, "delta_opts": None},
    "network": {"feature_dim": 2, "vector_dim": 0, "offsets": [0], "layers": [LAYER]},
    "decoding": {"acoustic_scale": 0.1, "prior_scale": 1.0, "frame_subsampling": 1},
    "tree_sha256": None,
}


def make_forward_command(path, manifest):
    tensors = {"shift": [[1, 0]], "scale": [[1, 2]], "counts": [1, 3]}
    tensors |= {"stack.0.weight": [[1, 0], [0, 1]], "stack.0.bias": [0, 0]}
    arrays = {name: np.array(values, np.float32) for name, values in tensors.items()}
    safetensors.numpy.save_file(arrays, path / "model.safetensors")
    (path / "model.json").write_text(json.dumps(manifest))
    return "forward", path, write_feature_dir(path / "data", {"u": [[1, 1]]}), f"ark:{path}/ark"


def test_format_1_opens(tmp_path):
    call_senone(*make_forward_command(tmp_path, FORMAT_1))
    scores = parse_archive((tmp_path / "ark").read_bytes())["u"]
    np.testing.assert_allclose(scores, [np.log(0.5) - np.log([0.25, 0.75])], atol=1e-6)


def test_newer_format_is_rejected_with_upgrade_message(tmp_path, capsys):
    assert "please upgrade" in run_failing_command(
        capsys, *make_forward_command(tmp_path, FORMAT_1 | {"format": 4})
    )


def copy_model(source, directory, version=3, has_record=True):
    """Save the model of `source` in `directory`, in format `version`."""
    with open_step(StepSpec("train", directory, [])) as step:
        save_model(step, load_model(source), source)
        if version == 2:
            manifest = json.loads((step.staging_directory / "model.json").read_text()) | {
                "format": 2
            }
            for key in ("criterion", "checksums", "network_sha256", "detects"):
                del manifest[key]
            (step.staging_directory / "model.json").write_text(json.dumps(manifest))
    if not has_record:
        shutil.rmtree(directory / ".senone")
    load_model(directory)
    return directory


@pytest.mark.parametrize(("version", "has_record"), [(3, False), (2, True), (2, False)])
def test_corrupt_or_replaced_weights_are_refused(work_directory, tmp_path, version, has_record):
    model_dir = copy_model(work_directory / "exp/dnn", tmp_path / "model", version, has_record)
    weights = (model_dir / "model.safetensors").read_bytes()
    (model_dir / "model.safetensors").write_bytes(weights[:-8192] + bytes(4096) + weights[-4096:])
    with pytest.raises(SenoneError, match=r"model\.safetensors.* (corrupt|damaged)"):
        load_model(model_dir)
    (model_dir / "model.safetensors").write_bytes(weights)
    shutil.copyfile(work_directory / "exp/dnn_mmi/final.nnet", model_dir / "final.nnet")
    with pytest.raises(SenoneError, match=r"final\.nnet is corrupt or was replaced"):
        load_model(model_dir)
    (model_dir / "final.nnet").unlink()
    load_model(model_dir)


@pytest.mark.parametrize("name", ["dnn_int8", "aebn_nnet", "dnn_joint", "cnn", "tdnn_crf"])
def test_format_2_opens_without_step_record(work_directory, tmp_path, name):
    model_dir = copy_model(work_directory / "exp" / name, tmp_path / "model", 2, has_record=False)
    assert read_criterion(model_dir) == ("lf-mmi" if name == "tdnn_crf" else "unknown")


def test_format_3_criterion_is_independent_of_lattice_scale(work_directory, tmp_path):
    model_dir = copy_model(work_directory / "exp/dnn_crf", tmp_path / "model")
    manifest = json.loads((model_dir / "model.json").read_text())
    manifest["decoding"]["lattice_scale"] = 1
    (model_dir / "model.json").write_text(json.dumps(manifest))
    assert load_model(model_dir).is_lf_mmi
    (model_dir / "phone_scores.mat").unlink()
    with pytest.raises(SenoneError, match=r"phone_scores\.mat is missing"):
        load_model(model_dir)


def iterate_keys(node):
    """Yield each object of a JSON document with each of its keys."""
    if isinstance(node, dict):
        yield from ((node, key) for key in list(node))
    if isinstance(node, dict | list):
        for child in list(node.values() if isinstance(node, dict) else node):
            yield from iterate_keys(child)


@pytest.mark.parametrize("version", [2, 3])
def test_every_misspelled_or_mistyped_manifest_key_is_refused(work_directory, tmp_path, version):
    model_dir = copy_model(work_directory / "exp/cnn", tmp_path / "model", version)
    manifest = json.loads((model_dir / "model.json").read_text())

    def assert_refused():
        (model_dir / "model.json").write_text(json.dumps(manifest))
        with pytest.raises(SenoneError, match=r"model\.json"):
            load_model(model_dir)

    for parent, key in iterate_keys(manifest):
        value = parent.pop(key)
        if key != "int8" and parent is not manifest.get("checksums"):
            assert_refused()
        for wrong_key, wrong_value in ((key + "x", value), (key, [[None]]), (key, -1.5)):
            parent[wrong_key] = wrong_value
            assert_refused()
            del parent[wrong_key]
        parent[key] = value


@pytest.mark.parametrize(
    ("kind", "name"),
    [("nnet1", "ali_train_pdf.counts"), ("nnet3", "final.mdl"), ("onnx", "model.onnx")],
)
def test_export_uses_prior_counts(work_directory, tmp_path, kind, name):
    model_dir = copy_model(work_directory / "exp/dnn", tmp_path / "model")

    def export_file(output_name):
        call_senone("export", "--format", kind, model_dir, tmp_path / output_name)
        return (tmp_path / output_name / name).read_bytes()

    original = export_file("original")
    save_text_vector(model_dir / "prior_counts", load_model(model_dir).counts[::-1].copy())
    from_native_directory = export_file("native")
    (model_dir / "model.json").unlink()
    assert original != from_native_directory == export_file("imported")
