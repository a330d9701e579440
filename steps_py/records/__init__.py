"""Step records: resuming, the overwrite rule, staleness and relocation."""
