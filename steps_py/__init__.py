"""The steps of senone: hybrid DNN-HMM acoustic models for Kaldi."""
