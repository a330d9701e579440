"""The systems that recipes build, in the order of the results table."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Features = Literal["mfcc", "fbank", "fmllr", "fbank+fmllr"]


class System(NamedTuple):
    description: str
    prerequisite: str | None
    stages: tuple[int, ...]
    """The stages of local/stages.sh that build it."""
    features: Features | None
    """The stored features that it reads, if any."""


SYSTEMS = {
    "mono": System("monophone GMM", None, (3,), "mfcc"),
    "tri1": System("triphone GMM, deltas", "mono", (4,), "mfcc"),
    "tri2": System("triphone GMM, LDA+MLLT", "tri1", (5,), "mfcc"),
    "tri3": System("triphone GMM, SAT with fMLLR", "tri2", (6,), "mfcc"),
    "tri3_bmmi": System("tri3 after boosted MMI", "tri3", (7,), "mfcc"),
    "dnn": System("DBN, then cross-entropy", "tri3", (9, 10), "fmllr"),
    "dnn_realign": System("dnn trained again on its own alignments", "dnn", (11,), "fmllr"),
    "dnn_mmi": System("dnn after lattice MMI", "dnn", (12, 13), "fmllr"),
    "dnn_smbr": System("dnn after lattice sMBR", "dnn", (12, 14), "fmllr"),
    "dnn_joint": System("dnn, transitions and LM scores after joint MMI", "dnn", (15,), "fmllr"),
    "dnn_crf": System("dnn's layers under the exact CRF (LF-MMI)", "dnn", (16,), "fmllr"),
    "tdnn_crf": System("factorised TDNN under the CRF (LF-MMI)", "tri3", (17,), "fbank+fmllr"),
    "cnn": System("convolution and pooling along frequency", "tri3", (18,), "fbank"),
    "dnn_sparse": System("dnn with two thirds of its weights pruned", "dnn", (19,), "fmllr"),
    "dnn_int8": System("dnn in 8 bits", "dnn", (20,), "fmllr"),
    "dnn_priors": System("dnn with the scale of its priors tuned on dev", "dnn", (21,), "fmllr"),
    "attributes": System("detectors of articulatory attributes; no WER", "tri3", (22,), "fmllr"),
    "aebn": System("GMM on an autoencoder of dnn's logits", "dnn", (23,), "fmllr"),
    "tandem": System("GMM on a narrow hidden layer", "dnn", (24,), "fmllr"),
    "combined": System("the systems of --combine, by minimum Bayes risk", None, (25,), None),
    "subword": System("tdnn_crf on letters and subwords, with no dictionary", None, (26,), None),
}
STUDY = System("the comparison of --study", "tri3", (27,), "fmllr")
STUDIES = {
    **dict.fromkeys(
        ("pretraining", "depth", "context", "targets", "features", "data", "noise"), ()
    ),
    "sequence": ("dnn", "dnn_joint", "dnn_crf"),
    "bigram": ("dnn_mmi", "dnn_joint"),
}
"""For each study, the systems that it compares in addition to the networks that it trains."""

FMLLR_STAGE = 8
"""The first stage after those of the GMMs."""
_COMMON_STAGES = (1, 2)


def add_prerequisites(names: Iterable[str]) -> list[str]:
    """Return `names` and all their prerequisites, in the order of SYSTEMS.

    >>> add_prerequisites(["tri2"])
    ['mono', 'tri1', 'tri2']
    """
    required = set(names)
    for name, system in reversed(SYSTEMS.items()):
        if name in required and system.prerequisite:
            required.add(system.prerequisite)
    return [name for name in SYSTEMS if name in required]


def list_required_stages(names: Iterable[str], has_study: bool = False) -> list[int]:
    """Return the stages of local/stages.sh that build `names` and their prerequisites.

    >>> list_required_stages(["tdnn_crf"])
    [1, 2, 3, 4, 5, 6, 8, 17]
    """
    systems = [SYSTEMS[name] for name in add_prerequisites(names)] + [STUDY] * has_study
    stages = {*_COMMON_STAGES, *(stage for system in systems for stage in system.stages)}
    if any("fmllr" in (system.features or "") for system in systems):
        stages.add(FMLLR_STAGE)
    return sorted(stages)
