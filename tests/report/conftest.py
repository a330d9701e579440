import gzip

import pytest

from steps_py.core.text import write_lines, write_table
from tests.support import call_senone, encode_lattices


@pytest.fixture
def tiny_setup(tmp_path, monkeypatch):
    """Change to a directory with data/{dev,test,eval}, words.txt, and lattices of exp/{a,b}.

    Each set has one utterance, whose best path is `A X` up to LM weight 10 and `A Y` above it.
    The reference is `A X` in dev and `A Y` in the other sets, so dev's weights give those a WER of
    50, and their own best weights give 0.
    """
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "words.txt", {"<eps>": 0, "A": 1, "X": 2, "Y": 3})
    for set_name, reference in {"dev": "A X", "test": "A Y", "eval": "A Y"}.items():
        write_table(tmp_path / f"data/{set_name}/text", {set_name: reference})
        write_table(tmp_path / f"data/{set_name}/utt2spk", {set_name: "speaker"})
        text = f"{set_name} \n0 1 1 0,0,1\n1 2 2 1,0,1\n1 2 3 0,10.5,1\n2 0,0,\n\n"
        archive = gzip.compress(encode_lattices(text.encode()))
        for system in "ab":
            write_lines(tmp_path / f"exp/{system}/decode_{set_name}/num_jobs", [1])
            (tmp_path / f"exp/{system}/decode_{set_name}/lat.1.gz").write_bytes(archive)
    return tmp_path


@pytest.fixture
def read_stdout(capsys):
    """Return a function that runs a command in this process and returns its standard output."""

    def run_command(*arguments):
        capsys.readouterr()
        call_senone(*arguments)
        return capsys.readouterr().out

    return run_command
