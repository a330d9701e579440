"""The commands by task, in the order of `senone --help`, and their entry functions."""

import pkgutil

from steps_py.cli.command import EntryFunction

COMMAND_GROUPS = {
    "Common commands": {
        "run": "recipe.runner:run_recipe",
        "transcribe": "steps.transcribe:transcribe_files",
        "results": "steps.report:print_results",
        "compare": "steps.report:print_comparison",
        "export": "steps.export:export_model",
        "validate": "steps.validate:validate_directory",
    },
    "Data and features": {
        "import-dir": "steps.data:import_directory",
        "import-audio": "steps.data:import_audio",
        "make-feats": "steps.data:make_features",
        "paste-feats": "steps.data:paste_features",
        "make-fmllr-feats": "steps.gmm:make_fmllr_features",
        "make-bn-feats": "steps.network:make_bottleneck_features",
        "hold-out": "steps.data:split_validation_set",
        "check-leaks": "steps.data:check_leaks",
        "write-transcripts": "steps.data:write_transcripts",
    },
    "Lexicons, language models and graphs": {
        "train-lm": "steps.lang:train_lm",
        "prepare-lang": "steps.lang:prepare_lang",
        "mkgraph": "steps.lang:make_graph",
        "const-arpa": "steps.lang:make_const_arpa",
        "estimate-prons": "steps.lang:estimate_pronunciations",
        "make-subwords": "steps.lang:make_subwords",
        "make-phone-task": "steps.lang:make_phone_task",
    },
    "Training": {
        "train-gmm": "steps.gmm:train_gmm",
        "train-gmm-mmi": "steps.gmm:train_gmm_mmi",
        "pretrain-dbn": "steps.frame_training:pretrain_dbn",
        "train": "steps.frame_training:train_network",
        "train-mmi": "steps.sequence_training:train_mmi",
        "train-mpe": "steps.sequence_training:train_mpe",
        "train-joint": "steps.sequence_training:train_joint",
        "train-crf": "steps.sequence_training:train_crf",
        "train-aebn": "steps.frame_training:train_aebn",
        "train-attributes": "steps.frame_training:train_attributes",
        "average": "steps.network:average_networks",
        "quantise": "steps.network:quantise_network",
    },
    "Alignment and decoding": {
        "align": "steps.decode:align_dataset",
        "convert-ali": "steps.decode:convert_alignments",
        "make-denlats": "steps.decode:make_denominator_lattices",
        "decode": "steps.decode:decode_dataset",
        "rescore": "steps.decode:rescore_lattices",
        "forward": "steps.network:write_network_scores",
    },
    "Scoring and analysis": {
        "score": "steps.scoring:score_decode",
        "ctm": "steps.scoring:print_ctm",
        "combine": "steps.scoring:combine_decodes",
        "tune-priors": "steps.scoring:tune_priors",
        "study": "steps.report:write_study",
        "new-words": "steps.report:count_new_words",
    },
    "Set-up": {
        "setup": "recipe.installation:install_tools",
        "path": "recipe.installation:print_search_path",
    },
}
PUBLIC_COMMANDS = {
    name: entry for group in COMMAND_GROUPS.values() for name, entry in group.items()
}
COMMANDS = PUBLIC_COMMANDS | {
    # Only senone's own jobs and stages call these.
    "job": "steps.workers:run_job",
    "wav-archive": "steps.workers:print_wav_archive",
    "hidden-archive": "steps.workers:print_hidden_archive",
    "check-archive": "steps.workers:check_archive",
    "run-subword-recipe": "recipe.runner:run_subword_recipe",
}


def load_entry(command: str) -> EntryFunction:
    entry: EntryFunction = pkgutil.resolve_name(f"steps_py.{COMMANDS[command]}")
    return entry
