"""The names of the files that scoring writes in a decode directory."""

import re
from pathlib import Path
from typing import NamedTuple, Self

from steps_py.core.errors import SenoneError, require_files

BEST_WER = "scoring_kaldi/best_wer"
DETAILS = "scoring_kaldi/wer_details"
REFERENCE = "scoring_kaldi/test_filt.txt"


class ScoringWeights(NamedTuple):
    lm_weight: int
    insertion_penalty: float

    @property
    def file_name(self) -> str:
        return f"wer_{self.lm_weight}_{self.insertion_penalty}"

    @property
    def hypothesis_file(self) -> str:
        return f"scoring_kaldi/penalty_{self.insertion_penalty}/{self.lm_weight}.txt"

    @classmethod
    def read_best_wer(cls, decode_dir: Path) -> Self:
        """Return the weights that the best_wer file of `decode_dir` names."""
        require_files(decode_dir, "a scored decode directory", BEST_WER)
        path = decode_dir / BEST_WER
        weights = cls.parse_file_name(path.read_text("utf-8", "replace"))
        if weights is None:
            raise SenoneError(f"{path} must end in a file name of the form wer_LMWT_WIP")
        return weights

    @classmethod
    def parse_file_name(cls, text: str) -> Self | None:
        """Parse wer_LMWT or wer_LMWT_WIP at the end of `text`, or return None."""
        match = re.search(r"wer_(\d+)(?:_(-?\d+\.?\d*))?\s*$", text)
        return cls(int(match[1]), float(match[2] or 0)) if match else None
