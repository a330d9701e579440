from steps_py.core.text import read_table, write_table
from steps_py.lang.langdir import LangDir
from steps_py.scoring.references import References


def test_sentence_markers_are_stripped_for_scoring_and_training(work_directory, tmp_path):
    source, lang = work_directory / "data/dev", work_directory / "data/lang"
    plain = read_table(source / "text")
    wrapped = {name: f"<s> {text} </s>" for name, text in plain.items()}
    write_table(tmp_path / "text", wrapped)
    write_table(tmp_path / "utt2spk", read_table(source / "utt2spk"))
    assert References(tmp_path, lang, None).words == References(source, lang, None).words
    assert LangDir(lang).convert_to_word_ids(wrapped, tmp_path) == LangDir(
        lang
    ).convert_to_word_ids(plain, tmp_path)
