"""Content digests of files and directories, which touching or moving does not change."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from pathlib import Path

from steps_py.core.scp_paths import decode_scp_path

MISSING = "missing"
SCP_LINE = re.compile(rb"(\S+)\s+((?:[^:\[\s]++|.)*?)(:\d+)?(\[[\d:,]*\])?\s*")
"""A key, a target, an offset and a range. The possessive part only makes matching faster."""

_MEMBER_NAME = re.compile(
    r"""
    utt2spk | spk2utt | spk2gender | text | segments | reco2file_and_channel | stm | glm
    | (feats|cmvn|wav|lat)\.scp | (feats|cmvn)\.ark
    | (words|phones|oov)\.txt | oov\.int | topo | phones | (L|L_disambig|G|HCLG)\.fst | G\.carpa
    | pieces\.model | num_pdfs | num_jobs | (ali|lat)\.\d+\.gz | trans\.\d+ | shares
    | final\.(mdl|alimdl|mat|occs|nnet|feature_transform) | tree | \d+\.(dbn|nnet)
    | (online_cmvn|cmvn|delta|splice)_opts | norm_vars | delta_order | ivector_dim
    | frame_subsampling_factor | (model|decoding|front_end)\.json | model\.safetensors
    | backbone\.py
    | phone_scores\.mat | prior_counts | ali_train_pdf\.counts | (attributes|summary)\.txt
    """,
    re.VERBOSE,
)
"""The files that steps read from a directory. No other file affects the directory's digest."""
_PHONES_MEMBER_NAME = re.compile(r"\w+\.(txt|int|csl)")
_FORMAT_1_IGNORED = (
    *(".*", "wer_*", "hyp.txt", "*.ctm", "*.log", "*~", "README*", "notes*"),
    *("utt2dur", "reco2dur", "utt2num_frames", "frame_shift"),
)

KnownFiles = dict[str, tuple[int, int, str]]
"""Maps an absolute path to its size, modification time and digest."""


class Fingerprinter:
    """Computes digests. A file is read only if its size or time differs from `known_files`."""

    def __init__(
        self,
        known_files: KnownFiles,
        cwd: Path = Path(),
        *,
        includes_audio_index: bool = False,
        tolerates_missing: bool = False,
        map_path: Callable[[str], str] = str,
    ) -> None:
        """Relative paths in an scp file start from `cwd`, and absolute ones go through `map_path`.

        With `includes_audio_index`, wav.scp counts even in a directory that has features.
        With `tolerates_missing`, a deleted file keeps its digest from `known_files`.
        """
        self._known_files, self._cwd, self._map_path = dict(known_files), cwd, map_path
        self._includes_audio_index = includes_audio_index
        self._tolerates_missing = tolerates_missing
        self.seen_files: KnownFiles = {}
        self.changed_files: list[str] = []
        """Those of `known_files` that were found to have other content."""

    def compute_digest(self, path: Path) -> str:
        """Return the digest of `path`. That of an scp file covers the files that it points to."""
        if path.is_dir():
            return self._hash_members(path, self._is_input_member)
        if path.suffix == ".scp" and path.is_file():
            return _hash_lines(self._describe_scp_entries(path))
        return self.compute_checksum(path)

    def matches_digest(self, path: Path, digest: str, is_format_1: bool) -> bool:
        """Return whether `path` is unchanged since a step record stored `digest` for it."""
        if self.compute_digest(path) == digest:
            return True
        # Format 1 hashed all files of a directory. Unrelated ones may have been added since.
        return (is_format_1 and path.is_dir()) and any(
            self._hash_members(path, is_member) == digest
            for is_member in (_is_known_member, _is_format_1_member)
        )

    def compute_checksum(self, path: Path | str) -> str:
        """Return the SHA-256 of the bytes of the file `path`, or MISSING."""
        name = os.path.abspath(path)
        size, modified, digest = self._known_files.get(name, (-1, -1, MISSING))
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            return digest if self._tolerates_missing else MISSING
        if (size, modified) != (status.st_size, status.st_mtime_ns):
            with open(name, "rb") as file:
                known_digest, digest = digest, hashlib.file_digest(file, "sha256").hexdigest()
            if known_digest not in (MISSING, digest):
                self.changed_files.append(name)
        entry = status.st_size, status.st_mtime_ns, digest
        self._known_files[name] = self.seen_files[name] = entry
        return digest

    def register_checksum(self, path: Path, checksum: str) -> None:
        """Store the `checksum` of a file that was just renamed to `path`."""
        status = path.stat()
        self._known_files[os.path.abspath(path)] = status.st_size, status.st_mtime_ns, checksum

    def _is_input_member(self, path: Path) -> bool:
        """Exclude two indexes that a move changes, if the data that steps read is there too."""
        if path.name == "wav.scp" and not self._includes_audio_index:
            return not path.with_name("feats.scp").exists()
        if path.name == "lat.scp":
            return not path.with_name("lat.1.gz").exists()
        return _is_known_member(path)

    def _hash_members(self, directory: Path, is_member: Callable[[Path], bool]) -> str:
        def hash_member(path: Path) -> str:
            if path.is_dir():
                return self._hash_members(path, is_member)
            # The audio may have been deleted since the features were computed.
            return (self.compute_checksum if path.name == "wav.scp" else self.compute_digest)(path)

        # Subdirectories belong to other steps (decode_dev, graph), except a lang's phones/.
        return _hash_lines(
            os.fsencode(f"{path.name} {hash_member(path)}")
            for path in sorted(directory.iterdir())
            if is_member(path) and (path.is_file() or path.name == "phones")
        )

    def _describe_scp_entries(self, path: Path) -> list[bytes]:
        entries = []
        digests: dict[bytes, bytes] = {}
        for line in path.read_bytes().splitlines():
            if match := SCP_LINE.fullmatch(line):
                key, target, offset, span = match.groups(b"")
                if target not in digests:
                    digests[target] = os.fsencode(self._describe_target(os.fsdecode(target)))
                entries.append(b" ".join([key, digests[target], offset, span]))
        return entries

    def _describe_target(self, target: str) -> str:
        if not target.endswith("|"):
            path = os.path.join(self._cwd, decode_scp_path(target))
            return self.compute_checksum(self._map_path(path))
        # A command depends on the files that it names.
        words = [word.strip("'\"") for word in target[:-1].split()]
        base = words[1] if len(words) > 1 and words[0] == "cd" else ""
        paths = (self._map_path(os.path.join(self._cwd, base, word)) for word in words)
        checksums = map(self.compute_checksum, paths)
        return " ".join([target, *(checksum for checksum in checksums if checksum != MISSING)])


def list_input_files(paths: Iterable[Path | None]) -> set[str]:
    """Return the files that a command reads from `paths`, with the archives of their indexes."""
    files: set[str] = set()
    for path in filter(None, paths):
        members = filter(_is_known_member, path.iterdir()) if path.is_dir() else [path]
        for member in members:
            files.add(str(member))
            if member.name in ("feats.scp", "cmvn.scp"):
                matches = map(SCP_LINE.fullmatch, member.read_bytes().splitlines())
                files.update(os.fsdecode(match[2]) for match in matches if match)
    return files


def _is_known_member(path: Path) -> bool:
    if _MEMBER_NAME.fullmatch(path.name):
        return True
    in_phones = _PHONES_MEMBER_NAME.fullmatch(path.name) and path.parent.name == "phones"
    return bool(in_phones) and _is_format_1_member(path)


def _is_format_1_member(path: Path) -> bool:
    return not any(fnmatch(path.name, pattern) for pattern in _FORMAT_1_IGNORED)


def _hash_lines(lines: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\n".join(lines)).hexdigest()
