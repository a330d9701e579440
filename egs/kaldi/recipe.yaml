imports_kaldi_setup: true
