"""The command that validates a data, lang or alignment directory."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option, define_switch
from steps_py.core.errors import SenoneError, require_files
from steps_py.data.datadir import DataDir
from steps_py.lang.langdir import LangDir
from steps_py.validate.findings import Findings

_MARKER_FILES = {
    "data": ("utt2spk", "wav.scp", "feats.scp", "text"),
    "alignment": ("ali.*.gz",),
    "lang": ("L.fst", "L_disambig.fst", "topo", "oov.int"),
}


@dataclass(frozen=True)
class ValidateConfig:
    fix: bool = define_switch(
        "repair what is unambiguous, and keep the originals in DIRECTORY/.backup"
    )
    data: Path | None = define_option(None, "the data directory to check alignments against")
    lang: Path | None = define_option(
        None, "the lang directory to check transcripts or alignments against"
    )


def validate_directory(directory: Path, *, config: ValidateConfig = ValidateConfig()) -> int:
    """Report all problems of a data, lang or alignment directory."""
    findings = _check_directory(config, directory)
    if config.fix and findings.repairs:
        backup = findings.apply_repairs()
        print(*(f"fixed: {text}" for text in findings.list_messages("fixable")), sep="\n")
        if backup:
            print(f"The originals are in {backup}")
        findings = _check_directory(config, directory)
    for kind, text in sorted(findings.entries, key=lambda finding: finding.kind):
        print(f"{kind}: {text}")
    errors, fixable = len(findings.list_messages("error")), len(findings.list_messages("fixable"))
    summary = f"{errors} to fix by hand, and {fixable} for --fix"
    print(f"{directory}: {summary if errors + fixable else 'no problems'}")
    return int(errors + fixable > 0)


def _check_directory(config: ValidateConfig, directory: Path) -> Findings:
    from steps_py.validate.alignment_dir import check_alignment_dir
    from steps_py.validate.data_dir import check_data_dir
    from steps_py.validate.lang_dir import check_lang_dir

    role = "a data, lang or alignment directory"
    require_files(directory, role)
    kinds = [
        kind for kind, signs in _MARKER_FILES.items() if any(any(directory.glob(s)) for s in signs)
    ]
    if not kinds:
        raise SenoneError(f"{directory} is not {role}")
    if (config.data and kinds[0] != "alignment") or (config.lang and kinds[0] == "lang"):
        flag = "--data" if config.data else "--lang"
        raise SenoneError(f"{flag} does not apply to {directory}, which is a {kinds[0]} directory")
    findings, lang = Findings(directory), LangDir(config.lang) if config.lang else None
    if kinds[0] == "data":
        check_data_dir(findings, lang)
    elif kinds[0] == "lang":
        check_lang_dir(findings)
    else:
        check_alignment_dir(findings, DataDir(config.data) if config.data else None, lang)
    return findings
