"""Runs Kaldi's programs as pipelines and jobs."""
