"""The GMM baselines, trained by Kaldi's programs."""
